// The CPU back end's description of itself. It runs every op at every shape that a model may have.
// A workspace size counts the op's fp32 intermediates, beside which the rest is small.
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "ops/latent.h"
#include "ops/moe.h"
#include "ops/recurrent.h"
#include "quant/stored_type.h"

namespace draftline::cpu {
namespace {

size_t float_rows(size_t width) { return sizeof(float) * kMaxRows * width; }

Support needs_rows(size_t width) { return {.workspace_bytes = float_rows(width)}; }

class CpuTraits final : public BackendTraits {
 public:
  std::string_view name() const override { return "cpu"; }

  size_t weight_bytes(const Tensor& matrix) const override {
    const TypeInfo& stored = type_info(stored_as(matrix.type));
    const size_t row_bytes = matrix.columns() / stored.block_values * stored.block_bytes;
    return round_up<size_t>(matrix.rows(), kPanel) * row_bytes;
  }
  size_t activation_bytes(int width) const override { return float_rows(width); }

  Support matmul(const Tensor&) const override { return {}; }
  Support attention(const Attention& shape) const override {
    return needs_rows(size_t{2} * (shape.heads + shape.kv_heads) * shape.head_size);
  }
  Support sampling(int) const override { return {}; }
  Support weight_scales() const override { return {}; }
  Support query_temperature() const override { return {}; }
  Support attention_sinks() const override { return {}; }
  Support expert_biases() const override { return {}; }
  Support sandwich_norm(int hidden_size) const override { return needs_rows(hidden_size); }
  Support per_layer_embedding(int size) const override { return needs_rows(size); }
  Support delta_net(const DeltaNet& net) const override {
    return needs_rows(net.projected_width());
  }
  Support short_convolution(const ShortConvolution& convolution) const override {
    return needs_rows(size_t{3} * convolution.width);
  }
  Support moe(const Moe& moe, int hidden_size) const override {
    const auto slot = [&](const Experts& experts) {
      return size_t{2} * hidden_size + experts.width;
    };
    return needs_rows(moe.router.top_k * slot(moe.routed) + moe.shared.count * slot(moe.shared));
  }
  Support latent_attention(const LatentLayer& layer, const Tensor&) const override {
    return needs_rows(layer.size() + layer.compressor_state_width() + layer.indexer.heads);
  }
  Support hyper_connections(int) const override { return {}; }
  Support draft_head(int, int) const override { return {}; }
};

}  // namespace

const BackendTraits& traits() {
  static const CpuTraits traits;
  return traits;
}

}  // namespace draftline::cpu
