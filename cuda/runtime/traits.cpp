// The CUDA back end's description of itself: the shapes that its kernels take, and their memory.
#include "cuda/attention/attention.h"
#include "cuda/common/head_size.h"
#include "cuda/deepseek/latent.h"
#include "cuda/gemm/weight_bytes.h"
#include "cuda/moe/experts.h"
#include "cuda/norm/norm.h"
#include "cuda/runtime/backend.h"
#include "cuda/sampling/sampling.h"

namespace draftline::cuda {
namespace {

Support at_most(const char* what, int width, int limit) {
  return {width <= limit ? "" : concat(what, " is ", width, "; CUDA supports up to ", limit)};
}

class CudaTraits final : public BackendTraits {
 public:
  std::string_view name() const override { return "cuda"; }

  size_t weight_bytes(const Tensor& matrix) const override { return cuda_bytes(matrix); }
  size_t offloaded_bytes(const Tensor& matrix) const override { return cuda_tiles_bytes(matrix); }
  size_t activation_bytes(int width) const override {
    return kMaxRows * (sizeof(float) + sizeof(uint16_t) * round_up(width, kTileInputs));
  }

  // Split-K stops at twice the outputs that fill a GPU, which is under 40K on the largest. The LM
  // head is wider, but writes its logits elsewhere.
  Support matmul(const Tensor& matrix) const override {
    const size_t sums = std::min<size_t>(SplitKSums::kMaxSplits * matrix.rows(), 40 << 10);
    return {"", sizeof(float) * kMaxRows * sums};
  }
  Support attention(const Attention& shape) const override {
    return {AttentionHeadSizes::refusal(shape.head_size),
            attention_workspace_bytes(shape, kMaxRows)};
  }
  Support sampling(int vocabulary) const override {
    return {"", sample_workspace_bytes(vocabulary)};
  }

  Support weight_scales() const override { return {}; }
  Support query_temperature() const override { return {}; }
  Support attention_sinks() const override { return {}; }
  Support expert_biases() const override { return {}; }

  Support sandwich_norm(int hidden_size) const override {
    return at_most("the hidden size of a model with sandwich norms", hidden_size,
                   kMaxSandwichWidth);
  }
  Support per_layer_embedding(int size) const override {
    return at_most("the size of a per-layer embedding", size, kMaxPerLayerEmbeddingWidth);
  }
  Support delta_net(const DeltaNet&) const override { return {}; }
  Support short_convolution(const ShortConvolution&) const override { return {}; }
  Support moe(const Moe& moe, int hidden_size) const override {
    return {"", moe_workspace_bytes(moe, hidden_size, kMaxRows)};
  }
  Support latent_attention(const LatentLayer& layer, const Tensor& grouped_output) const override {
    std::string refusal = LatentHeadSizes::refusal(layer.size());
    if (refusal.empty() && layer.indexer.heads > 0) {
      refusal = LatentHeadSizes::refusal(layer.indexer.keys.size());
    }
    if (refusal.empty()) refusal = CudaLatentOps::groups_refusal(grouped_output);
    return {refusal, CudaLatentOps::workspace_bytes(layer)};
  }
  Support hyper_connections(int) const override { return {}; }
  Support draft_head(int columns, int top_k) const override {
    return {"", kMaxLogitRows * (columns + sizeof(int32_t) * top_k)};
  }
};

}  // namespace

const BackendTraits& traits() {
  static const CudaTraits traits;
  return traits;
}

}  // namespace draftline::cuda
