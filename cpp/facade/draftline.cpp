#include "facade/draftline.h"

#include <utility>

#include "cpu/backend.h"
#include "cuda/gemm/weight_bytes.h"
#include "facade/models.h"
#include "model/matrix_parts.h"
#include "models/registry.h"
#include "platform/limits.h"
#include "platform/nvidia_gpu.h"
#include "speculate/block_proposer.h"
#include "speculate/mtp_proposer.h"

#ifdef DRAFTLINE_WITH_CUDA
#include "cuda/runtime/backend.h"
#endif

namespace draftline {
namespace {

bool chooses_cuda(const std::string& device) {
  if (device != "auto" && device != "cpu" && device != "cuda") {
    fail(Fault::Argument, "device must be 'auto', 'cpu' or 'cuda', not '", device, "'");
  }
  if (device == "cpu") return false;
  const std::string reason = cuda_unavailable_reason();
  if (device == "cuda" && !reason.empty()) fail(Fault::Device, "CUDA cannot be used: ", reason);
  return reason.empty();
}

// Throws unless the GPU and the host have the memory that the placement needs.
void check_placement(Backend& backend, const ModelFiles& files, const Placement& placement,
                     std::optional<int> wanted_context) {
  const LoadedModels models = files.dry_run(backend, placement);
  const size_t offloaded = placement.bytes.in_host_memory();
  const int context =
      std::min(models.target.model->shape().context,
               backend.offloading() ? wanted_context.value_or(kShortContext) : kShortContext);
  const std::string subject =
      concat(files.target.path(), ": with ", files.drafter.file ? "its drafter and " : "",
             "a context of ", context, " tokens, ",
             offloaded > 0 ? "and offloaded as far as it can be, " : "", "the model");
  check_fits(backend, subject, context, models.bytes_needed(backend));
  if (offloaded == 0) return;
  if (const size_t free = backend.offloading()->free_host_memory(); offloaded > free) {
    fail(Fault::Device, files.target.path(), ": to fit ", backend.description(), ", ",
         format_bytes(offloaded), " of the model must stay in host memory, but only ",
         format_bytes(free), " of that is free");
  }
}

}  // namespace

std::string cuda_unavailable_reason() {
#ifdef DRAFTLINE_WITH_CUDA
  return cuda::unavailable_reason();
#else
  return "draftline was built without it; reinstall with -C cmake.define.DRAFTLINE_CUDA=ON";
#endif
}

std::vector<std::string> cpu_kernels() { return cpu::available_isas(); }

int default_threads() { return host::default_threads(); }

std::unique_ptr<Backend> open_backend(const DeviceOptions& options) {
  [[maybe_unused]] const bool on_gpu = chooses_cuda(options.device);
#ifdef DRAFTLINE_WITH_CUDA
  if (on_gpu) {
    cuda::Options chosen = cuda::options_named(options.kernels);
    chosen.memory_limit = options.gpu_memory.value_or(chosen.memory_limit);
    return cuda::make_backend(chosen);
  }
#endif
  return cpu::make_backend({options.threads, options.kernels});
}

double read_bandwidth(const DeviceOptions& options) {
  [[maybe_unused]] const bool on_gpu = chooses_cuda(options.device);
#ifdef DRAFTLINE_WITH_CUDA
  if (on_gpu) return cuda::read_bandwidth();
#endif
  return cpu::read_bandwidth(options.threads);
}

std::shared_ptr<Engine> load_engine(const std::shared_ptr<Backend>& backend, const GgufFile& target,
                                    DrafterSource drafter, KvType kv_type,
                                    std::optional<int> context) {
  const ModelFiles files{target, drafter, kv_type};
  const Placement placement = files.place(*backend, context);
  if (drafter.file && drafter.optional && placement.bytes.slows_decoding() &&
      !ModelFiles{target, {}, kv_type}.place(*backend, context).bytes.slows_decoding()) {
    fail(Fault::Device, "the target fits ", backend->description(), " alone, but not beside it");
  }
  check_placement(*backend, files, placement, context);
  LoadedModels models = files.load(*backend, placement);
  auto engine = std::make_shared<Engine>(backend, std::move(models.target),
                                         models.footprint.workspace, placement.bytes);
  if (models.block_drafter.model) {
    engine->set_drafter(
        std::make_shared<BlockProposer>(engine->runner(), std::move(models.block_drafter)));
  } else if (models.mtp_head.model) {
    engine->set_drafter(std::make_shared<MtpProposer>(engine->runner(), std::move(models.mtp_head),
                                                      drafter.options.shortlist == true));
  } else if (drafter.file && drafter.token_map) {
    engine->set_drafter(std::make_shared<ModelProposer>(*backend, std::move(models.draft_model),
                                                        std::move(*drafter.token_map),
                                                        engine->shape().vocabulary));
  }
  return engine;
}

std::shared_ptr<Engine> load_engine(const DeviceOptions& device, const GgufFile& target,
                                    DrafterSource drafter) {
  // The reason is taken once: a GPU that was busy may be free by the time the model is loaded.
  DeviceOptions chosen = device;
  const std::string reason = device.device == "auto" ? cuda_unavailable_reason() : "";
  if (device.device == "auto") chosen.device = reason.empty() ? "cuda" : "cpu";
  std::shared_ptr<Engine> engine =
      load_engine(open_backend(chosen), target, std::move(drafter), device.kv_type, device.context);
  if (!reason.empty() && has_nvidia_gpu()) engine->set_passed_over(reason);
  return engine;
}

Fit fit(const DeviceOptions& device, const GgufFile& target, const GgufFile* drafter) {
  const std::unique_ptr<Backend> backend = open_backend(device);
  DrafterSource source{drafter};
  const bool own_head = drafter && drafter->path() == target.path() && has_mtp_head(target);
  if (drafter && !own_head && !is_block_drafter(*drafter) && !is_mtp_sidecar(*drafter)) {
    source.token_map.emplace();
  }
  const ModelFiles files{target, source, device.kv_type};
  const Placement placement = files.place(*backend, device.context);
  const LoadedModels models = files.dry_run(*backend, placement);
  const BytesForLength needed = models.bytes_needed(*backend);
  const int context = models.target.model->shape().context;
  const size_t free = backend->free_memory(), least = needed(std::min(context, kShortContext));
  const size_t offloaded = placement.bytes.in_host_memory();
  const bool loads =
      least <= free && (offloaded == 0 || offloaded <= backend->offloading()->free_host_memory());
  return {backend->description(),
          free,
          least,
          context,
          loads ? longest_context(free, context, needed) : 0,
          placement.bytes};
}

bool is_block_drafter(const GgufFile& file) { return is_drafter(file.metadata()); }

bool has_mtp_head(const GgufFile& file) { return mtp_place(TensorReader(file)) != MtpPlace::None; }

bool is_mtp_sidecar(const GgufFile& file) {
  return mtp_place(TensorReader(file)) == MtpPlace::Sidecar;
}

ModelDescription describe(const GgufFile& file, KvType kv_type) {
  Loader loader(file, cpu::traits());
  loader.kv_type = kv_type;
  const std::string architecture = file.metadata().text("general.architecture");
  ModelDescription model;
  if (is_block_drafter(file)) {
    const auto drafter = load_drafter(loader, nullptr);
    model = {drafter->shape(), "drafter", architecture, drafter->aux_hidden().depths,
             drafter->block_size()};
  } else if (mtp_place(loader) == MtpPlace::Sidecar) {
    model = {load_mtp_head(loader, nullptr)->shape(), "MTP head", architecture};
  } else {
    model = {load_target(loader)->shape(), "target", architecture};
  }
  for (const Tensor& stored : file.tensors()) {
    const Tensor tensor = widened(stored, nullptr);
    const bool matrix = tensor.rank > 1 && is_supported(tensor.type);
    model.cpu_weight_bytes += matrix ? cpu::traits().weight_bytes(tensor) : tensor.data.size();
    model.cuda_weight_bytes += matrix ? cuda_bytes(tensor) : tensor.data.size();
  }
  return model;
}

}  // namespace draftline
