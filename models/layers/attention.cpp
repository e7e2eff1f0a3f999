// Reads self-attention's keys and tensors, declares its KV cache, and calls its ops.
#include "models/layers/attention.h"

#include <cmath>

#include "models/layers/rope.h"

namespace draftline {
namespace {

Attention read_heads(const BlockLoader& block, const AttentionConfig& config) {
  const int heads = block.integer("attention.head_count", 1, kMaxHeads);
  const int kv_heads = block.integer("attention.head_count_kv", 1, heads, heads);
  if (heads % kv_heads != 0) {
    block.keys().refuse(Fault::Format, heads, " heads cannot share ", kv_heads, " KV heads evenly");
  }
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_size = config.head_size,
          .window = config.window,
          .causal = config.causal,
          .kv_type = block.loader.kv_type};
}

}  // namespace

int read_head_size(const BlockLoader& block, const std::string& suffix) {
  const Metadata& keys = block.keys();
  const std::string prefix = block.prefix + "attention.";
  const std::string key = prefix + "key_length" + suffix;
  const int size = keys.has(key)
                       ? keys.integer(key, 1, kMaxWidth)
                       : block.hidden_size() / keys.integer(prefix + "head_count", 1, kMaxHeads);
  if (size == 0 || size % 16 != 0 || size > kMaxHeadSize) {
    keys.refuse(Fault::Unsupported, "the head size is ", size, "; multiples of 16 up to ",
                kMaxHeadSize, " are supported");
  }
  if (keys.integer(prefix + "value_length" + suffix, 1, kMaxWidth, size) != size) {
    keys.refuse(Fault::Unsupported, "keys and values of different lengths are not supported");
  }
  return size;
}

AttentionConfig load_attention_config(const BlockLoader& block, bool interleaved_rope) {
  const int size = read_head_size(block);
  const double scale = block.keys().real(block.prefix + "attention.scale", 0, 0);
  return {.head_size = size,
          .scale = static_cast<float>(scale > 0 ? scale : 1 / std::sqrt(size)),
          .rope = load_rope(block.loader, block.prefix, size, interleaved_rope)};
}

std::vector<int> read_windows(const BlockLoader& block, int layers, int period) {
  const Metadata& keys = block.keys();
  const std::string key = block.prefix + "attention.sliding_window", pattern = key + "_pattern";
  const int window = keys.integer(key, 0, kAnyCount, 0);
  std::vector<int> windows(layers);
  if (window == 0) return windows;
  std::vector<bool> slides;
  if (const Value* value = keys.find(pattern); value && !std::holds_alternative<int64_t>(*value)) {
    slides = keys.flags(pattern, layers);
  } else {
    period = keys.integer(pattern, 0, kMaxLayers, period);
    for (int i = 1; i <= layers; ++i) slides.push_back(period == 0 || i % period != 0);
  }
  for (int i = 0; i < layers; ++i) windows[i] = slides[i] ? window : 0;
  return windows;
}

SelfAttention::SelfAttention(const BlockLoader& block, const AttentionConfig& config,
                             std::optional<int> shared_cache)
    : scale_(config.scale), qkv_{.rope = config.rope, .temperature = config.temperature} {
  const Attention heads = read_heads(block, config);
  block.require(block.loader.traits().attention(heads), "attention");
  cache_ = shared_cache ? *shared_cache : block.shape.declare(heads);
  const Attention& cached = block.shape.cache[cache_];
  if (heads.heads != cached.heads || heads.kv_heads != cached.kv_heads) {
    block.keys().refuse(Fault::Format, "layer ", block.index,
                        " has other head counts than the layer whose keys it shares");
  }
  const int q_width = heads.heads * config.head_size;
  const int kv_width = shared_cache ? 0 : heads.kv_heads * config.head_size;
  load_projections(block, config, config.gated ? 2 * q_width : q_width, kv_width);
  output_ = block.linear("attn_output", q_width, block.hidden_size());

  Loader& loader = block.loader;
  queries_ = {loader.shared_rows("queries", q_width),
              config.gated ? loader.shared_rows("query gates", q_width) : nullptr};
  if (config.sinks) {
    block.require(loader.traits().attention_sinks(), "attention");
    queries_.sinks = loader.vector(block.name("attn_sinks.weight"), heads.heads);
  }
  if (config.temperature.beta != 0) block.require(loader.traits().query_temperature(), "attention");
  attended_ = loader.shared_activations("attended", q_width);
}

void SelfAttention::load_projections(const BlockLoader& block, const AttentionConfig& config,
                                     int q_width, int kv_width) {
  const int width = block.hidden_size();
  if (config.qk_norm) qkv_.q_norm = block.norm("attn_q_norm", config.head_size);
  if (kv_width == 0) {
    qkv_.q = block.linear("attn_q", width, q_width);
    // Some files keep these, although nothing reads them.
    for (const char* stem : {"attn_k.", "attn_v.", "attn_k_norm."}) {
      block.loader.skip(block.name(stem));
    }
    return;
  }
  if (block.has("attn_qkv.weight")) {
    const auto parts =
        block.loader.stacked(block.name("attn_qkv"), width, {q_width, kv_width, kv_width});
    qkv_.q = parts[0];
    qkv_.k = parts[1];
    qkv_.v = parts[2];
  } else {
    qkv_.q = block.linear("attn_q", width, q_width);
    qkv_.k = block.linear("attn_k", width, kv_width);
    if (block.has("attn_v.weight") || !config.values_from_keys) {
      qkv_.v = block.linear("attn_v", width, kv_width);
    }
  }
  if (config.qk_norm) qkv_.k_norm = block.norm("attn_k_norm", config.head_size);
  qkv_.v_norm = config.v_norm;
}

OutputProjection SelfAttention::operator()(const ForwardPass& pass, const Activations& in) const {
  const Attention& attention = pass.shape.cache[cache_];
  pass.ops.project_qkv(in, qkv_, attention, pass.batch, queries_);
  pass.ops.attend(queries_, attention, scale_, pass.batch, *attended_);
  return {*attended_, output_};
}

void SelfAttention::cache_context(const ForwardPass& pass, const Activations& context) const {
  QkvProjection kv = qkv_;
  kv.q = {};
  pass.ops.project_qkv(context, kv, pass.shape.cache[cache_], pass.batch, {});
}

}  // namespace draftline
