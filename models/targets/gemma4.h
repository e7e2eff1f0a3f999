// Gemma 4: sliding and global layers with heads of different sizes, and a norm on both sides of
// every sublayer. Some sizes add experts beside the MLP, and others per-layer embeddings and
// layers that share an earlier one's keys and values.
#pragma once

#include <optional>

#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/feed_forward.h"
#include "models/layers/per_layer_embedding.h"

namespace draftline {

AttentionConfig load_gemma4_attention(const BlockLoader& block, bool sliding);

class Gemma4Layer final : public Layer {
 public:
  Gemma4Layer(const BlockLoader& block, const AttentionConfig& config,
              std::optional<int> shared_cache = {},
              const std::optional<PerLayerEmbeddings>& inputs = {});

  void run(const ForwardPass& pass, const RmsNorm& next) const override;
  void cache_context(const ForwardPass& pass, const Activations& context) const override {
    attention_.cache_context(pass, context);
  }

 private:
  // An MoE that runs beside the MLP, with a norm of its own.
  struct ParallelMoe {
    RmsNorm norm;
    Moe moe;
    Activations* normed;  // [rows][hidden_size]
    float* mixed;         // [rows][hidden_size]
  };

  void load_experts(const BlockLoader& block);

  SelfAttention attention_;
  RmsNorm ffn_norm_;
  Mlp mlp_;
  std::optional<ParallelMoe> experts_;
  std::optional<PerLayerGate> input_;
  SandwichNorm after_attention_, after_ffn_, after_input_;
};

std::unique_ptr<Target> load_gemma4(Loader& loader, const std::string& prefix);

// make_target() with Gemma's scaled embedding and capped logits.
std::unique_ptr<Target> make_gemma_target(Loader& loader, const std::string& prefix,
                                          Decoder decoder);

}  // namespace draftline
