// The feed-forward sublayer.
#pragma once

#include "models/layer.h"

namespace draftline {

// ffn_down(gating(ffn_gate(in), ffn_up(in)))
class Mlp {
 public:
  explicit Mlp(const Block& block, const Gating& gating = {});

  Branch operator()(const Pass& pass, const Activations& in) const;

 private:
  Gating gating_;
  Linear gate_, up_, down_;
  Activations* hidden_;  // [rows][feed_forward_length]
};

// An MLP, or a mixture of experts in a layer that has a router.
class FeedForward {
 public:
  explicit FeedForward(const Block& block) : mlp_(block) {}

  // x += this(normed), then normed = next(x)
  void add(const Pass& pass, const Norm& next) const { pass.add(mlp_(pass, pass.normed), next); }

 private:
  Mlp mlp_;
};

}  // namespace draftline
