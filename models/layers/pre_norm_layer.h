// The usual layer: a token mixer and a feed-forward sublayer, each with an RMSNorm before it.
#pragma once

#include "models/layers/feed_forward.h"

namespace draftline {

struct FeedForwardConfig {
  const char* norm = "ffn_norm";  // what the file calls the norm before it
  MoeConfig moe;
};

// Mixer is SelfAttention, GatedDeltaNet or GatedConvolution.
template <typename Mixer>
class PreNormLayer final : public Layer {
 public:
  PreNormLayer(const BlockLoader& block, const typename Mixer::Config& mixer,
               const FeedForwardConfig& ffn = {})
      : mixer_(block, mixer), ffn_norm_(block.norm(ffn.norm)), ffn_(block, ffn_norm_, ffn.moe) {}

  void run(const ForwardPass& pass, const RmsNorm& next) const override {
    pass.add(mixer_(pass, pass.normed), ffn_norm_);
    ffn_.add(pass, next);
  }

  void cache_context(const ForwardPass& pass, const Activations& context) const override {
    if constexpr (requires { &Mixer::cache_context; }) mixer_.cache_context(pass, context);
  }

 private:
  Mixer mixer_;
  RmsNorm ffn_norm_;
  FeedForward ffn_;
};

}  // namespace draftline
