#include "cuda/offload/offload.h"

#include <optional>

#include "cuda/gemm/matmul.h"
#include "cuda/offload/expert_cache.h"

namespace draftline::cuda {
namespace {

constexpr size_t kBufferAlignment = 256;

class CudaOffloadOps final : public OffloadOps {
 public:
  explicit CudaOffloadOps(Stream& stream) : stream_(stream) {}

  size_t free_host_memory() const override { return Stream::free_pinnable_memory(); }

  std::unique_ptr<Weight> load_to_host(const Tensor& matrix) override {
    if (!prefetcher_) prefetcher_.emplace(stream_);
    return repack(stream_, matrix, &*prefetcher_);
  }

  std::unique_ptr<ExpertCache> expert_cache(const Experts& like, int layers, int slots) override {
    return std::make_unique<SlotCache>(stream_, like, layers, slots);
  }

 private:
  Stream& stream_;
  std::optional<Prefetcher> prefetcher_;  // for the matrices that matmuls stream
};

}  // namespace

std::unique_ptr<OffloadOps> make_offload_ops(Stream& stream) {
  return std::make_unique<CudaOffloadOps>(stream);
}

void stream_weights(Stream& stream, std::span<const MatmulOperand> operands) {
  const auto packed = [](const MatmulOperand& each) -> const PackedWeight& {
    return static_cast<const PackedWeight&>(*each.weight);
  };
  Prefetcher* prefetcher = nullptr;
  size_t bytes = 0;
  for (const MatmulOperand& each : operands) {
    if (!packed(each).prefetcher) continue;
    prefetcher = packed(each).prefetcher;
    bytes += round_up(packed(each).tile_bytes(), kBufferAlignment);
  }
  if (!prefetcher) return;

  // Both grow at once, since a pass that is captured may use them the other way round.
  std::byte* const buffers[] = {stream.workspace(bytes, Stream::Workspace::EvenWeights),
                                stream.workspace(bytes, Stream::Workspace::OddWeights)};
  prefetcher->begin_step([&](cudaStream_t side, int buffer) {
    std::byte* next = buffers[buffer];
    for (const MatmulOperand& each : operands) {
      const PackedWeight& weight = packed(each);
      if (!weight.prefetcher) continue;
      check(cudaMemcpyAsync(next, weight.tiles.get(), weight.tile_bytes(), cudaMemcpyHostToDevice,
                            side),
            "streaming weights");
      each.view->tiles = next;
      next += round_up(weight.tile_bytes(), kBufferAlignment);
    }
  });
}

}  // namespace draftline::cuda
