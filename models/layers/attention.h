// The attention sublayer.
#pragma once

#include <optional>

#include "models/layers/layer.h"

namespace draftline {

// What the layers of one kind have in common.
struct AttentionStyle {
  int head_size = 0;
  float scale = 1;
  Rope rope;
  int window = 0;
  bool causal = true;
  bool qk_norm = false;
  bool gated = false;             // attn_q also makes a gate for each head's output
  bool values_from_keys = false;  // in a layer that lacks attn_v
  RmsNorm v_norm;
};

// Reads attention.key_length<suffix>, which value_length must match.
int read_head_size(const Block& block, const std::string& suffix = "");

// Reads the head size, the scale and RoPE. Any block will do.
AttentionStyle load_attention_style(const Block& block, bool interleaved_rope = false);

class SelfAttention {
 public:
  // Declares a cache in block.shape, unless it is to read the one that an earlier layer writes.
  SelfAttention(const Block& block, const AttentionStyle& style,
                std::optional<int> shared_cache = {});

  Branch operator()(const Pass& pass, const Activations& in) const;
  void cache_context(const Pass& pass, const Activations& context) const;

 private:
  void load_projections(const Block& block, const AttentionStyle& style, int q_width, int kv_width);

  int cache_;  // its place in the model's shape
  float scale_;
  QkvProjection qkv_;
  Linear output_;
  Queries queries_;
  Activations* attended_;  // [rows][heads * head_size]
};

}  // namespace draftline
