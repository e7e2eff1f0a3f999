// Llama and the families that differ from it only in a few options. models/registry.cpp has a row
// for each. Any of them may have MoE layers: Mixtral is a `llama`.
#pragma once

#include "models/layers/attention.h"
#include "models/layers/feed_forward.h"

namespace draftline {

class LlamaLayer final : public Layer {
 public:
  LlamaLayer(const BlockLoader& block, const AttentionConfig& config)
      : attention_(block, config), ffn_norm_(block.norm("ffn_norm")), ffn_(block, ffn_norm_) {}

  void run(const ForwardPass& pass, const RmsNorm& next) const override {
    pass.add(attention_(pass, pass.normed), ffn_norm_);
    ffn_.add(pass, next);
  }

  void cache_context(const ForwardPass& pass, const Activations& context) const override {
    attention_.cache_context(pass, context);
  }

 private:
  SelfAttention attention_;
  RmsNorm ffn_norm_;
  FeedForward ffn_;
};

struct LlamaFamily {
  bool interleaved_rope = false;
  bool qk_norm = false;
  // Whether attention.sliding_window applies: to every layer, as in Mistral, or to those that
  // attention.sliding_window_pattern marks.
  bool sliding_window = false;
  int nope_interval = 0;  // if set, every layer of this many has no RoPE (NoPE)
};

std::unique_ptr<Target> load_llama(Loader& loader, const std::string& prefix, LlamaFamily family);

}  // namespace draftline
