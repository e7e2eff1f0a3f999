#include "facade/draftline.h"

#include <utility>

#include "cpu/backend.h"
#include "cuda/gemm/weight_bytes.h"
#include "engine/fit.h"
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

// Caches grow on demand, so a model need only leave room for this many tokens.
constexpr int kShortContext = 512;

bool chooses_cuda(const std::string& device) {
  if (device != "auto" && device != "cpu" && device != "cuda") {
    fail(Fault::Argument, "device must be 'auto', 'cpu' or 'cuda', not '", device, "'");
  }
  if (device == "cpu") return false;
  const std::string reason = cuda_unavailable_reason();
  if (device == "cuda" && !reason.empty()) fail(Fault::Device, "CUDA cannot be used: ", reason);
  return reason.empty();
}

// A target, and one kind of drafter or none.
struct Models {
  Loaded<Target> target, draft_model;
  Loaded<DraftModel> block_drafter;
  Loaded<MtpHead> mtp_head;
  Footprint footprint;
};

// A dry run, unless there is a `backend`.
Models load_models(const BackendTraits& traits, Backend* backend, const GgufFile& target,
                   const DrafterSource& drafter, KvType kv_type) {
  Models models;
  const auto loader_for = [&](const GgufFile& file, Storage& storage) {
    return backend ? Loader(file, *backend, storage) : Loader(file, traits);
  };
  Loader target_loader = loader_for(target, models.target.storage);
  target_loader.kv_type = kv_type;
  models.target.model = load_target(target_loader);
  models.footprint = target_loader.footprint();
  if (!drafter.file) return models;
  Storage storage;
  Loader loader = loader_for(*drafter.file, storage);
  loader.kv_type = kv_type;
  const auto keep = [&](auto& loaded, auto model) {
    loaded = {std::move(storage), std::move(model)};
  };
  if (drafter.token_map) {
    keep(models.draft_model, load_target(loader));
  } else if (mtp_place(loader) != MtpPlace::None) {
    keep(models.mtp_head, load_mtp_head(loader, models.target.model.get(), drafter.options));
  } else {
    keep(models.block_drafter, load_drafter(loader, models.target.model.get(), drafter.options));
  }
  models.footprint += loader.footprint();
  return models;
}

BytesForLength bytes_needed(const Backend& backend, const Models& models) {
  const ModelShape& shape = models.target.model->shape();
  const DraftModel* block = models.block_drafter.model.get();
  const MtpHead* mtp = models.mtp_head.model.get();
  const Target* small = models.draft_model.model.get();
  const size_t logits = shape.vocabulary + (small ? small->shape().vocabulary : 0);
  const size_t fixed =
      models.footprint.total() + graph_reserve(backend) + sizeof(float) * kMaxLogitRows * logits;
  return [&shape, block, mtp, small, fixed](int length) {
    const int drafts = block ? block->max_drafts() : mtp ? MtpProposer::kMaxChain : 0;
    return fixed + shape.target_bytes(length, drafts) +
           (mtp ? MtpProposer::cache_bytes(*mtp, shape, length) : 0) +
           (block ? BlockProposer::cache_bytes(*block, shape, length) : 0) +
           (small ? small->shape().target_bytes(length, 0) : 0);
  };
}

void check_models_fit(const Backend& backend, const std::string& path, const Models& models) {
  const bool drafter =
      models.block_drafter.model || models.mtp_head.model || models.draft_model.model;
  const int context = std::min(models.target.model->shape().context, kShortContext);
  const std::string subject = concat(path, ": with ", drafter ? "its drafter and " : "",
                                     "a context of ", context, " tokens, the model");
  check_fits(backend, subject, context, bytes_needed(backend, models));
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
  if (on_gpu) return cuda::make_backend(cuda::options_named(options.kernels));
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
                                    DrafterSource drafter, KvType kv_type) {
  drafter.options.shortlist_by_default = !backend->is_gpu();
  const BackendTraits& traits = backend->traits();
  check_models_fit(*backend, target.path(), load_models(traits, nullptr, target, drafter, kv_type));
  Models models = load_models(traits, backend.get(), target, drafter, kv_type);
  auto engine =
      std::make_shared<Engine>(backend, std::move(models.target), models.footprint.workspace);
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
      load_engine(open_backend(chosen), target, std::move(drafter), device.kv_type);
  if (!reason.empty() && has_nvidia_gpu()) engine->set_passed_over(reason);
  return engine;
}

Fit fit(const DeviceOptions& device, const GgufFile& target, const GgufFile* drafter) {
  const std::unique_ptr<Backend> backend = open_backend(device);
  DrafterSource source{drafter};
  if (drafter && !is_block_drafter(*drafter) && !is_mtp_sidecar(*drafter))
    source.token_map.emplace();
  const Models models = load_models(backend->traits(), nullptr, target, source, device.kv_type);
  const BytesForLength needed = bytes_needed(*backend, models);
  const int context = models.target.model->shape().context;
  const size_t free = backend->free_memory(), least = needed(std::min(context, kShortContext));
  return {backend->description(), free, least, context,
          least <= free ? longest_context(free, context, needed) : 0};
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
