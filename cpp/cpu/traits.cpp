// The CPU back end's description of itself. It runs every op at every shape that a model may have.
#include "cpu/backend.h"
#include "ops/latent.h"
#include "ops/moe.h"
#include "ops/recurrent.h"
#include "quant/stored_type.h"

namespace draftline::cpu {
namespace {

size_t float_rows(size_t width) { return sizeof(float) * kMaxRows * width; }

class CpuTraits final : public BackendTraits {
 public:
  std::string_view name() const override { return "cpu"; }

  size_t weight_bytes(const Tensor& matrix) const override {
    const TypeInfo& stored = type_info(stored_as(matrix.type));
    const size_t row_bytes = matrix.columns() / stored.block_values * stored.block_bytes;
    return round_up<size_t>(matrix.rows(), 16) * row_bytes;
  }
  size_t activation_bytes(int width) const override { return float_rows(width); }

  Support matmul(const Tensor&) const override { return {}; }
  Support attention(const Attention&) const override { return {}; }
  Support sampling(int) const override { return {}; }
  Support sandwich_norm(int) const override { return {}; }
  Support per_layer_embedding(int) const override { return {}; }
  Support delta_net(const DeltaNet&) const override { return {}; }
  Support moe(const Moe&, int) const override { return {}; }
  Support latent_attention(const LatentLayer&, const Tensor&) const override { return {}; }
  Support hyper_connections(int) const override { return {}; }
  Support draft_head(int, int) const override { return {}; }
};

}  // namespace

const BackendTraits& traits() {
  static const CpuTraits traits;
  return traits;
}

}  // namespace draftline::cpu
