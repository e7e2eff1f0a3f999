#include "models/decoder.h"

#include <cmath>

#include "models/rope.h"

namespace draftline {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadSize = 256;
constexpr int kMaxConvolutionTaps = 64;

Attention read_heads(const Metadata& keys, const std::string& prefix, int width) {
  const int heads = keys.integer(prefix + "head_count", 1, kMaxHeads);
  const int kv_heads = keys.integer(prefix + "head_count_kv", 1, heads, heads);
  if (heads % kv_heads != 0) {
    keys.refuse(Fault::Format, heads, " heads cannot share ", kv_heads, " KV heads evenly");
  }
  const int size = keys.integer(prefix + "key_length", 1, kMaxWidth, width / heads);
  if (size == 0 || size % 16 != 0 || size > kMaxHeadSize) {
    keys.refuse(Fault::Unsupported, "the head size is ", size, "; multiples of 16 up to ",
                kMaxHeadSize, " are supported");
  }
  if (keys.integer(prefix + "value_length", 1, kMaxWidth, size) != size) {
    keys.refuse(Fault::Unsupported, "keys and values of different lengths are not supported");
  }
  return {.heads = heads, .kv_heads = kv_heads, .head_size = size};
}

}  // namespace

Decoder::Decoder(Loader& loader, const std::string& prefix, Style style)
    : convolved_block_(style.convolved_block) {
  const Metadata& keys = loader.keys();
  shape_.layers = keys.integer(prefix + "block_count", 1, kMaxLayers);
  shape_.width = keys.integer(prefix + "embedding_length", 1, kMaxWidth);
  shape_.context = keys.integer(prefix + "context_length", 1, kMaxContext);
  const int ffn_width = keys.integer(prefix + "feed_forward_length", 1, kMaxWidth);
  const auto epsilon =
      static_cast<float>(keys.real(prefix + "attention.layer_norm_rms_epsilon", 0));
  Attention attention = read_heads(keys, prefix + "attention.", shape_.width);
  attention.layers = shape_.layers;
  const double scale = keys.real(prefix + "attention.scale", 0, 0);
  attention_scale_ = static_cast<float>(scale > 0 ? scale : 1 / std::sqrt(attention.head_size));

  rope_ = load_rope(loader, prefix, attention.head_size, style.adjacent_rope);
  output_norm_ = loader.norm("output_norm", shape_.width, epsilon);
  for (attention.layer = 0; attention.layer < shape_.layers; ++attention.layer) {
    shape_.cache.push_back(attention);
    layers_.push_back(load_layer(loader, attention, ffn_width, style));
  }

  x_ = loader.rows(shape_.width);
  q_ = loader.rows(attention.heads * attention.head_size);
  normed_ = loader.activations(shape_.width);
  attended_ = loader.activations(attention.heads * attention.head_size);
  hidden_ = loader.activations(ffn_width);
  if (convolved_block_ > 0) load_convolutions(loader, prefix);
}

void Decoder::load_convolutions(Loader& loader, const std::string& prefix) {
  const Metadata& keys = loader.keys();
  const int width = shape_.width;
  const int taps = keys.integer(prefix + "conv_kernel_size", 1, kMaxConvolutionTaps);
  const int group = keys.integer(prefix + "conv_group_size", 1, width);
  if (width % group != 0) {
    keys.refuse(Fault::Format, prefix, "conv_group_size is ", group,
                ", which does not divide the width of ", width);
  }
  const int outputs = 2 * taps * (width / group);
  float* deltas = loader.rows(outputs);
  for (int i = 0; i < shape_.layers; ++i) {
    const auto load = [&](const char* sublayer) -> Convolution {
      const std::string stem = concat("blk.", i, ".", sublayer, "_conv_");
      return {loader.matrix(stem + "proj.weight", width, outputs),
              loader.vector(stem + "base", width, taps, 2), taps, group, deltas};
    };
    layers_[i].attention_convolution = load("attn");
    layers_[i].ffn_convolution = load("ffn");
  }
  convolved_ = loader.activations(width);
}

Decoder::Layer Decoder::load_layer(Loader& loader, const Attention& attention, int ffn_width,
                                   Style style) const {
  const std::string block = concat("blk.", attention.layer, ".");
  const int width = shape_.width;
  const int q_width = attention.heads * attention.head_size;
  const int kv_width = attention.kv_heads * attention.head_size;

  QkvProjection qkv{.rope = rope_};
  if (loader.has(block + "attn_qkv.weight")) {
    const auto parts = loader.stacked(block + "attn_qkv", width, {q_width, kv_width, kv_width});
    qkv.q = parts[0];
    qkv.k = parts[1];
    qkv.v = parts[2];
  } else {
    qkv.q = loader.linear(block + "attn_q", width, q_width);
    qkv.k = loader.linear(block + "attn_k", width, kv_width);
    qkv.v = loader.linear(block + "attn_v", width, kv_width);
  }
  if (style.qk_norm) {
    qkv.q_norm = loader.norm(block + "attn_q_norm", attention.head_size, epsilon());
    qkv.k_norm = loader.norm(block + "attn_k_norm", attention.head_size, epsilon());
  }
  return {.attention_norm = loader.norm(block + "attn_norm", width, epsilon()),
          .qkv = qkv,
          .output = loader.linear(block + "attn_output", q_width, width),
          .ffn_norm = loader.norm(block + "ffn_norm", width, epsilon()),
          .gate = loader.linear(block + "ffn_gate", width, ffn_width),
          .up = loader.linear(block + "ffn_up", width, ffn_width),
          .down = loader.linear(block + "ffn_down", ffn_width, width)};
}

const Activations& Decoder::forward(Backend& ops, const Weight& embedding, float embedding_scale,
                                    const Step& step, const int32_t* tokens,
                                    const Taps* taps) const {
  const int rows = step.row_count;
  ops.embed(embedding, tokens, rows, embedding_scale, x_);
  tap(ops, taps, 0, rows);
  ops.normalize(x_, nullptr, rows, layers_.front().attention_norm, *normed_);
  for (int i = 0; i < shape_.layers; ++i) {
    const Layer& layer = layers_[i];
    const Norm& next_norm = i + 1 < shape_.layers ? layers_[i + 1].attention_norm : output_norm_;
    ops.project_qkv(enter(ops, layer.attention_convolution, rows), layer.qkv, shape_.cache[i], step,
                    {q_});
    ops.attend({q_}, shape_.cache[i], attention_scale_, step, *attended_);
    leave(ops, *attended_, layer.output, layer.attention_convolution, rows, layer.ffn_norm);
    ops.project_gated(enter(ops, layer.ffn_convolution, rows), layer.gate, layer.up, {}, rows,
                      *hidden_);
    leave(ops, *hidden_, layer.down, layer.ffn_convolution, rows, next_norm);
    tap(ops, taps, i + 1, rows);
  }
  return *normed_;
}

// A sublayer's input.
const Activations& Decoder::enter(Backend& ops, const Convolution& convolution, int rows) const {
  if (!convolution.projection) return *normed_;
  ops.drafting().convolve_input(*normed_, convolution, rows, convolved_block_, *convolved_);
  return *convolved_;
}

// Adds a sublayer's last product to the stream, and normalizes that for the next.
void Decoder::leave(Backend& ops, const Activations& in, const Linear& linear,
                    const Convolution& convolution, int rows, const Norm& next_norm) const {
  if (convolution.projection) {
    ops.drafting().convolve_output(in, linear, convolution, rows, convolved_block_, x_);
    ops.normalize(x_, nullptr, rows, next_norm, *normed_);
  } else {
    ops.project_residual(in, linear, rows, true, x_, next_norm, *normed_);
  }
}

void Decoder::tap(Backend& ops, const Taps* taps, int depth, int rows) const {
  if (!taps) return;
  int column = 0;
  for (const int wanted : taps->depths) {
    if (wanted == depth) ops.tap(x_, rows, shape_.width, taps->scale, *taps->out, column);
    column += shape_.width;
  }
}

const Activations& Decoder::select(Backend& ops, const int32_t* rows, int count) const {
  ops.normalize(x_, rows, count, output_norm_, *normed_);
  return *normed_;
}

void Decoder::cache_context(Backend& ops, const Activations& context, const Step& step) const {
  for (int i = 0; i < shape_.layers; ++i) {
    QkvProjection kv = layers_[i].qkv;
    kv.q = {};
    ops.project_qkv(context, kv, shape_.cache[i], step, {});
  }
}

}  // namespace draftline
