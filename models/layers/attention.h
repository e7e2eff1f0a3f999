// The self-attention sublayer: QKV projection, RoPE, paged GQA and the output projection.
#pragma once

#include <optional>
#include <vector>

#include "models/layers/layer.h"

namespace draftline {

// What the layers of one kind have in common.
struct AttentionConfig {
  int head_size = 0;
  float scale = 1;
  Rope rope;
  int window = 0;
  bool causal = true;
  bool qk_norm = false;
  bool gated = false;             // attn_q also makes a gate for each head's output
  bool values_from_keys = false;  // in a layer that lacks attn_v
  RmsNorm v_norm;
  bool sinks = false;
  QueryTemperature temperature;
};

// Reads attention.key_length<suffix>, which value_length must match.
int read_head_size(const BlockLoader& block, const std::string& suffix = "");

// Reads the head size, the scale and RoPE. Any block will do.
AttentionConfig load_attention_config(const BlockLoader& block, bool interleaved_rope = false);

// Each layer's sliding window; 0 is none. The file's
// attention.sliding_window_pattern marks the layers that slide, or gives a period whose last
// layer does not. Without that key the period is `period`, and with 0 all layers slide.
std::vector<int> read_windows(const BlockLoader& block, int layers, int period = 0);

class SelfAttention {
 public:
  using Config = AttentionConfig;

  // Declares a cache in block.shape, unless it is to read the one that an earlier layer writes.
  SelfAttention(const BlockLoader& block, const AttentionConfig& config,
                std::optional<int> shared_cache = {});

  OutputProjection operator()(const ForwardPass& pass, const Activations& in) const;
  void cache_context(const ForwardPass& pass, const Activations& context) const;

 private:
  void load_projections(const BlockLoader& block, const AttentionConfig& config, int q_width,
                        int kv_width);

  int cache_;  // an index into ModelShape::cache
  float scale_;
  QkvProjection qkv_;
  Linear output_;
  Queries queries_;
  Activations* attended_;  // [rows][heads * head_size]
};

}  // namespace draftline
