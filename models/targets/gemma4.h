// Gemma 4: sliding and global layers with heads of different sizes, and a norm on both sides of
// every sublayer. Some sizes add experts beside the MLP, and others per-layer embeddings and
// layers that share an earlier one's keys and values.
#pragma once

#include <optional>

#include "models/layers/attention.h"
#include "models/layers/feed_forward.h"
#include "models/layers/per_layer_embedding.h"

namespace draftline {

AttentionStyle load_gemma4_style(const Block& block, bool sliding);

class Gemma4Layer final : public Layer {
 public:
  Gemma4Layer(const Block& block, const AttentionStyle& style, std::optional<int> shared_cache = {},
              const std::optional<PerLayerEmbeddings>& inputs = {});

  void run(const Pass& pass, const RmsNorm& next) const override;
  void cache_context(const Pass& pass, const Activations& context) const override {
    attention_.cache_context(pass, context);
  }

 private:
  // They run beside the MLP, from a norm of their own.
  struct Routed {
    RmsNorm norm;
    Moe moe;
    Activations* normed;  // [rows][width]
    float* mixed;         // [rows][width]
  };

  void load_experts(const Block& block);

  SelfAttention attention_;
  RmsNorm ffn_norm_;
  Mlp mlp_;
  std::optional<Routed> experts_;
  std::optional<PerLayerGate> input_;
  SandwichNorm after_attention_, after_ffn_, after_input_;
};

std::unique_ptr<Target> load_gemma4(Loader& loader);

}  // namespace draftline
