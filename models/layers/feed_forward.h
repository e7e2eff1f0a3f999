// The feed-forward sublayer.
#pragma once

#include <variant>

#include "models/layers/layer.h"
#include "models/layers/moe.h"

namespace draftline {

// ffn_down(gating(ffn_gate(in), ffn_up(in))). Phi has no ffn_gate: its ffn_up holds both.
class Mlp {
 public:
  explicit Mlp(const BlockLoader& block, const GluActivation& gating = {});

  OutputProjection operator()(const ForwardPass& pass, const Activations& in) const;

 private:
  GluActivation gating_;
  Linear gate_, up_, down_;
  Activations* hidden_;  // [rows][feed_forward_length]
};

// An MLP, or a mixture of experts in a layer that has a router.
class FeedForward {
 public:
  // `norm` is the one before this sublayer.
  FeedForward(const BlockLoader& block, const RmsNorm& norm, const MoeConfig& config = {});

  // x += this(normed), then normed = next(x). It must end its layer.
  void add(const ForwardPass& pass, const RmsNorm& next) const;

 private:
  std::variant<Moe, Mlp> kind_;
};

}  // namespace draftline
