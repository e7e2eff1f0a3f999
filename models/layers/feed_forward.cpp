#include "models/layers/feed_forward.h"

namespace draftline {

Mlp::Mlp(const BlockLoader& block, const GluActivation& gating) : gating_(gating) {
  const int hidden = block.integer("feed_forward_length", 1, kMaxWidth);
  const std::string up = block.name("ffn_up");
  if (!block.has("ffn_gate.weight") && block.loader.rows_of(up + ".weight") == 2 * hidden) {
    const auto parts = block.loader.stacked(up, block.hidden_size(), {hidden, hidden});
    gate_ = parts[0];
    up_ = parts[1];
  } else {
    gate_ = block.linear("ffn_gate", block.hidden_size(), hidden);
    up_ = block.linear("ffn_up", block.hidden_size(), hidden);
  }
  down_ = block.linear("ffn_down", hidden, block.hidden_size());
  hidden_ = block.loader.shared_activations("hidden", hidden);
}

OutputProjection Mlp::operator()(const ForwardPass& pass, const Activations& in) const {
  pass.ops.project_gated(in, gate_, up_, gating_, pass.rows(), *hidden_);
  return {*hidden_, down_};
}

FeedForward::FeedForward(const BlockLoader& block, const RmsNorm& norm, const MoeConfig& config) {
  if (has_moe(block)) {
    kind_ = load_moe(block, norm, config);
  } else {
    kind_ = Mlp(block, config.gating);
  }
}

void FeedForward::add(const ForwardPass& pass, const RmsNorm& next) const {
  if (const auto* mlp = std::get_if<Mlp>(&kind_)) {
    return pass.add_last((*mlp)(pass, pass.normed), next);
  }
  pass.ops.moe().forward_residual(std::get<Moe>(kind_),
                                  {pass.x, pass.normed, pass.tokens, pass.rows()}, pass.x, next,
                                  pass.normed);
}

}  // namespace draftline
