#include "models/feed_forward.h"

namespace draftline {

Mlp::Mlp(const Block& block, const Gating& gating) : gating_(gating) {
  const int hidden = block.integer("feed_forward_length", 1, kMaxWidth);
  gate_ = block.linear("ffn_gate", block.width(), hidden);
  up_ = block.linear("ffn_up", block.width(), hidden);
  down_ = block.linear("ffn_down", hidden, block.width());
  hidden_ = block.loader.shared_activations("hidden", hidden);
}

Branch Mlp::operator()(const Pass& pass, const Activations& in) const {
  pass.ops.project_gated(in, gate_, up_, gating_, pass.rows(), *hidden_);
  return {*hidden_, down_};
}

}  // namespace draftline
