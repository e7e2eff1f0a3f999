#include "models/layers/feed_forward.h"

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

FeedForward::FeedForward(const Block& block, const Norm& norm, const MixtureStyle& style) {
  if (has_mixture(block.loader, block.name(""))) {
    kind_ = load_mixture(block.loader, block.prefix, block.name(""), block.width(), norm, style);
  } else {
    kind_ = Mlp(block, style.gating);
  }
}

void FeedForward::add(const Pass& pass, const Norm& next) const {
  if (const auto* mlp = std::get_if<Mlp>(&kind_)) {
    return pass.add_last((*mlp)(pass, pass.normed), next);
  }
  pass.ops.experts().mix_residual(std::get<Mixture>(kind_),
                                  {pass.x, pass.normed, pass.tokens, pass.rows()}, pass.x, next,
                                  pass.normed);
}

}  // namespace draftline
