// The CUDA back end, which implements ops/backend.h by launching kernels on one Stream.
#include "cuda/runtime/backend.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/attention/attention.h"
#include "cuda/deepseek/hyper.h"
#include "cuda/deepseek/latent.h"
#include "cuda/draft/drafting.h"
#include "cuda/gemm/matmul.h"
#include "cuda/moe/experts.h"
#include "cuda/norm/norm.h"
#include "cuda/offload/offload.h"
#include "cuda/recurrent/recurrent.h"
#include "cuda/runtime/probe.h"
#include "cuda/sampling/sampling.h"

namespace draftline::cuda {
namespace {

class CudaBackend final : public Backend, public GemmaOps {
 public:
  explicit CudaBackend(const Options& options) : stream_(options) {}

  const BackendTraits& traits() const override { return cuda::traits(); }
  std::string description() const override { return concat("cuda (", stream_.device().name, ")"); }
  bool is_gpu() const override { return true; }

  size_t free_memory() const override { return stream_.free_memory(); }

  size_t workspace_bytes() const override { return stream_.workspace_bytes(); }

  Memory allocate(size_t bytes) override { return stream_.allocate(bytes); }

  std::unique_ptr<Weight> load(const Tensor& matrix) override { return repack(stream_, matrix); }

  std::unique_ptr<Activations> activations(int width, int max_rows) override {
    auto rows = std::make_unique<Fp16Activations>(width, max_rows);
    rows->memory = stream_.allocate(traits().activation_bytes(width) * (max_rows / kMaxRows));
    auto* bounds = reinterpret_cast<float*>(rows->memory.get());
    rows->view = {reinterpret_cast<uint16_t*>(bounds + max_rows), bounds, max_rows};
    return rows;
  }

  void upload(void* device, const void* host, size_t bytes) override {
    stream_.upload(device, host, bytes);
  }

  void copy(void* device, const void* from, size_t bytes) override {
    stream_.copy(device, from, bytes);
  }

  const void* fetch(const void* device, size_t bytes,
                    const std::function<void()>& meanwhile) override {
    return stream_.fetch(device, bytes, meanwhile);
  }

  void read_cache(const Attention& attention, const std::byte* page, int slot,
                  uint16_t* host) override {
    const auto* stored = static_cast<const std::byte*>(stream_.fetch(page, attention.page_bytes()));
    auto* out = reinterpret_cast<std::byte*>(host);
    const CachePage layout{attention.head_size, attention.kv_type};
    for (const bool values : {false, true}) {
      for (int head = 0; head < attention.kv_heads; ++head) {
        out = std::copy_n(stored + layout.entry(head, values, slot), layout.entry_bytes(), out);
        if (attention.kv_type == KvType::Q8) {
          out = std::copy_n(stored + layout.scale(head, values, slot), sizeof(uint16_t), out);
        }
      }
    }
  }

  void run(const GraphKey& key, const std::function<void()>& ops) override {
    stream_.run(key, ops);
  }
  bool captures_graphs() const override { return true; }
  void read_clock(int64_t* nanoseconds) override { cuda::read_clock(stream_, nanoseconds); }

  void embed(const Weight& table, const int32_t* tokens, int rows, float scale, float* x) override {
    cuda::embed(stream_, table, tokens, rows, scale, x);
  }

  void rms_norm(const float* x, const int32_t* select, int rows, const RmsNorm& norm,
                Activations& out) override {
    cuda::rms_norm(stream_, x, select, rows, norm, out);
  }

  void rms_norm_floats(const float* x, const int32_t* select, int rows, int width,
                       const RmsNorm& norm, float* out) override {
    cuda::rms_norm_floats(stream_, x, select, rows, width, norm, out);
  }

  void store_activations(const float* x, int rows, int width, float scale, Activations& out,
                         int column) override {
    cuda::store_activations(stream_, x, rows, width, scale, out, column);
  }

  void project_qkv(const Activations& in, const QkvProjection& projection,
                   const Attention& attention, const ForwardBatch& batch, Queries q) override {
    const SplitKSums qkv =
        matmul_split_k(stream_, in, batch.row_count, {projection.q, projection.k, projection.v});
    rope_and_cache(stream_, qkv, projection, attention, batch, q);
  }

  void attend(Queries q, const Attention& attention, float scale, const ForwardBatch& batch,
              Activations& out) override {
    cuda::attend(stream_, q, attention, scale, batch, out);
  }

  void project_residual(const Activations& in, const Linear& linear, int rows, bool accumulate,
                        float* x, const RmsNorm& norm, Activations& out) override {
    add_rms_norm(stream_, matmul_split_k(stream_, in, rows, {linear}), accumulate, x, norm, out);
  }

  void project_residual_aux(const Activations& in, const Linear& linear, int rows, float* x,
                            const RmsNorm& norm, Activations& out,
                            const AuxHiddenSlot& copy) override {
    add_rms_norm_aux(stream_, matmul_split_k(stream_, in, rows, {linear}), x, norm, out, copy);
  }

  void project_sandwich(const Activations& in, const Linear& linear, int rows,
                        const SandwichNorm& sandwich, float* x, const RmsNorm& norm,
                        Activations& out) override {
    add_sandwich_norm(stream_, matmul_split_k(stream_, in, rows, {linear}), sandwich, x, norm, out);
  }

  void project_gated(const Activations& in, const Linear& gate, const Linear& up,
                     const GluActivation& gating, int rows, Activations& out) override {
    matmul_gated(stream_, in, rows, gate, up, gating, out);
  }

  void gate_per_layer_embedding(const Activations& in, const Weight& gate, float scale,
                                const PerLayerEmbedding& input, int rows,
                                Activations& out) override {
    cuda::gate_per_layer_embedding(stream_, matmul_split_k(stream_, in, rows, {Linear{&gate}}),
                                   scale, input, out);
  }

  void project_logits(const Activations& in, const Weight& head, int rows, float scale,
                      float softcap, float* logits) override {
    matmul_logits(stream_, in, rows, head, scale, softcap, logits);
  }

  void suppress(float* logits, int rows, int vocabulary, const int32_t* tokens,
                int count) override {
    cuda::suppress(stream_, logits, rows, vocabulary, tokens, count);
  }

  void sample(float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
              int32_t* tokens, int32_t fallback) override {
    cuda::sample(stream_, logits, rows, vocabulary, sampling_rows, tokens, fallback);
  }

  void logprobs(const float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
                const int32_t* tokens, Logprobs* out) override {
    cuda::logprobs(stream_, logits, rows, vocabulary, sampling_rows, tokens, out);
  }

  void accept(const ForwardBatch& batch, const int32_t* tokens, const int32_t* sampled,
              int32_t* accepted) override {
    cuda::accept(stream_, batch, tokens, sampled, accepted);
  }

  DraftOps& drafting() override { return drafting_; }
  MoeOps& moe() override { return *experts_; }
  GemmaOps& gemma() override { return *this; }
  HyperOps& hyper() override { return *hyper_; }
  LatentOps& latent() override { return latent_; }
  RecurrentOps& recurrent() override { return recurrent_; }
  OffloadOps* offloading() override {
    return stream_.device().integrated ? nullptr : offload_.get();
  }

 private:
  mutable Stream stream_;  // free_memory() waits for it
  CudaDraftOps drafting_{stream_};
  std::unique_ptr<MoeOps> experts_ = make_moe_ops(stream_);
  std::unique_ptr<HyperOps> hyper_ = make_hyper_ops(stream_);
  CudaLatentOps latent_{stream_};
  CudaRecurrentOps recurrent_{stream_};
  std::unique_ptr<OffloadOps> offload_ = make_offload_ops(stream_);
};

}  // namespace

Options options_named(const std::string& name) {
  if (!name.empty() && name != "eager" && name != "sm80") {
    fail(Fault::Argument, "kernels must be 'eager' or 'sm80' on CUDA, not '", name, "'");
  }
  return {.graphs = name != "eager", .ampere_only = name == "sm80"};
}

std::string unavailable_reason() {
  int driver = 0, major = 0, minor = 0, architecture = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver was found";
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (status == cudaErrorInsufficientDriver) {
    return concat("the NVIDIA driver supports CUDA ", driver / 1000, ".", driver % 1000 / 10,
                  ", and this build needs CUDA ", CUDART_VERSION / 1000,
                  "; update the driver, or reinstall draftline with an older toolkit");
  }
  if (status != cudaSuccess) return cudaGetErrorString(status);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0);
  const std::string gpu = concat("compute capability ", major, ".", minor);
  if (major < 8) return concat("the GPU has ", gpu, ", and 8.0 is needed");

  // This is the first call that needs a context, so it fails on a GPU that is full or taken.
  status = find_compiled_architecture(architecture);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    return concat("this build has no kernels for ", gpu, "; reinstall draftline on this machine");
  }
  return status == cudaSuccess ? ""
                               : concat("opening the GPU failed: ", cudaGetErrorString(status));
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (const std::string reason = unavailable_reason(); !reason.empty()) {
    fail(Fault::Device, "CUDA cannot be used: ", reason);
  }
  return std::make_unique<CudaBackend>(options);
}

}  // namespace draftline::cuda
