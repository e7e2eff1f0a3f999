// Llama and its Qwen relatives, which differ only in RoPE's pairing and in QK-norm. Mixtral is a
// `llama` with experts.
#pragma once

#include "models/layers/attention.h"
#include "models/layers/feed_forward.h"

namespace draftline {

class LlamaLayer final : public Layer {
 public:
  LlamaLayer(const Block& block, const AttentionStyle& style)
      : attention_(block, style), ffn_norm_(block.norm("ffn_norm")), ffn_(block, ffn_norm_) {}

  void run(const Pass& pass, const RmsNorm& next) const override {
    pass.add(attention_(pass, pass.normed), ffn_norm_);
    ffn_.add(pass, next);
  }

  void cache_context(const Pass& pass, const Activations& context) const override {
    attention_.cache_context(pass, context);
  }

 private:
  SelfAttention attention_;
  RmsNorm ffn_norm_;
  FeedForward ffn_;
};

std::unique_ptr<Target> load_llama(Loader& loader);
std::unique_ptr<Target> load_qwen2(Loader& loader);
std::unique_ptr<Target> load_qwen3(Loader& loader);
std::unique_ptr<Target> load_qwen3moe(Loader& loader);

}  // namespace draftline
