// Reads the keys and tensors of DeepSeek-V4's attention, declares its caches, and calls its ops. A
// layer has a sliding window of latent rows. With a compression ratio it also has one pooled row
// for every `ratio` positions, and at a ratio of 4 an indexer that picks the top-k of those.
// ops/latent.h has the equations.
#include "models/layers/latent_attention.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "models/layers/rope.h"
#include "quant/blocks.h"

namespace draftline {
namespace {

constexpr int kMaxChosen = 1 << 14;
constexpr int kIndexedRatio = 4;  // such layers have an indexer, and their blocks overlap
constexpr int kHeavyRatio = 128;

int read_multiple(const BlockLoader& block, const std::string& key, int unit, int most) {
  const int value = block.integer(key, 1, most);
  if (value % unit != 0) {
    block.keys().refuse(Fault::Unsupported, block.prefix, key, " is ", value,
                        "; only multiples of ", unit, " are supported");
  }
  return value;
}

// Only layers that compress use YaRN, and without its attention factor.
Rope load_latent_rope(const BlockLoader& block, int size, bool compressed) {
  const std::string& prefix = block.prefix;
  const std::string dimensions = prefix + "rope.dimension_count";
  block.keys().integer(dimensions, 2, size);
  if (!compressed) {
    return load_plain_rope(block.loader, prefix + "rope.freq_base", dimensions, size, true);
  }
  const std::string base = "attention.compress_rope_freq_base";
  block.keys().real(prefix + base, 0);
  if (const std::string key = prefix + "rope.scaling.yarn_attn_factor";
      block.keys().real(key, 0, 1) != 1) {
    block.keys().refuse(Fault::Unsupported, key, " is not supported in DeepSeek-V4");
  }
  return load_rope(block.loader, prefix, size, true, base);
}

// A layer's four caches. One that the layer lacks has a row_bytes of 0.
std::array<AuxCache*, 4> aux_caches_of(LatentLayer& layer) {
  return {&layer.window, &layer.compressor_state, &layer.compressor.rows, &layer.indexer.keys.rows};
}

}  // namespace

LatentAttention::LatentAttention(const BlockLoader& block, bool drafting) {
  Loader& loader = block.loader;
  const Metadata& keys = block.keys();
  const int width = block.hidden_size();
  const int heads = block.integer("attention.head_count", 1, kMaxHeads);
  const int size = read_multiple(block, "attention.key_length", kGroup, kMaxLatentSize);
  const int rank = block.integer("attention.q_lora_rank", 1, kMaxWidth);
  block.integer("attention.head_count_kv", 1, 1, 1);
  block.integer("attention.value_length", size, size, size);

  const std::string ratios = "attention.compress_ratios";
  const int ratio =
      drafting ? block.integer(ratios, 0, 0, 0) : block.integer(ratios, 0, kMaxContext);
  if (ratio != 0 && ratio != kIndexedRatio && ratio != kHeavyRatio) {
    keys.refuse(Fault::Unsupported, "layer ", block.index, " compresses by ", ratio, "; only ",
                kIndexedRatio, " and ", kHeavyRatio, " are supported");
  }
  // A block that is not causal sees a whole window of context before its anchor.
  const bool causal = !drafting || keys.flag(block.prefix + "attention.causal", false);
  const int window = block.integer("attention.sliding_window", drafting ? 0 : 1, kMaxContext);

  layer_ = {.heads = heads,
            .rope = load_latent_rope(block, size, ratio > 0),
            .sinks = loader.vector(block.name("attn_sinks.weight"), heads),
            .window = {2 * size, 1, causal || window == 0 ? window : window + 1},
            .causal = causal,
            .latent = loader.matrix(block.name("attn_kv.weight"), width, size),
            .latent_norm = block.norm("attn_kv_a_norm", size),
            .query_down = loader.matrix(block.name("attn_q_a.weight"), width, rank),
            .query_norm = block.norm("attn_q_a_norm", rank),
            .query_up = loader.matrix(block.name("attn_q_b.weight"), rank, heads * size)};
  queries_ = {loader.shared_activations("low-rank queries", rank),
              loader.shared_activations("latent queries", heads * size)};
  if (ratio > 0) load_compressors(block, ratio, rank);
  load_output(block);

  if (loader.kv_type != KvType::F16) {
    block.keys().refuse(Fault::Unsupported, "latent attention has no q8 KV cache");
  }
  first_aux_cache_ = static_cast<int>(block.shape.aux_caches.size());
  for (const AuxCache* aux_cache : aux_caches_of(layer_)) {
    if (aux_cache->row_bytes > 0) block.shape.declare(*aux_cache);
  }
}

// Both compressors and the indexer's weights come from one matmul, and share one compressor state.
void LatentAttention::load_compressors(const BlockLoader& block, int ratio, int rank) {
  Loader& loader = block.loader;
  std::vector<const Tensor*> matrices;
  std::vector<std::vector<float>> biases(ratio);  // the rows of position_bias
  const auto load = [&](const std::string& stem, int size) {
    const Compressor compressor{{2 * size, ratio},
                                block.norm(stem + "norm", size),
                                static_cast<int>(biases.front().size()),
                                ratio == kIndexedRatio};
    const int width = compressor.width();
    for (const char* part : {"kv.weight", "gate.weight"}) {
      matrices.push_back(&loader.take(block.name(stem + part), block.hidden_size(), width));
    }
    const Tensor& bias = loader.take(block.name(stem + "ape.weight"), width, ratio);
    for (int slot = 0; slot < ratio; ++slot) {
      biases[slot].resize(compressor.column + 2 * width);
      dequantize_row(bias.type, bias.row(slot), width, &biases[slot][compressor.column + width]);
    }
    return compressor;
  };

  layer_.compressor = load("attn_compressor_", layer_.size());
  if (ratio == kIndexedRatio) {
    const int size = read_multiple(block, "attention.indexer.key_length", kGroup, kMaxLatentSize);
    if (size < 2 * layer_.rope.pairs) {
      block.keys().refuse(Fault::Format, "the indexer's keys have ", size,
                          " values, but RoPE turns ", 2 * layer_.rope.pairs);
    }
    const int heads =
        read_multiple(block, "attention.indexer.head_count", 4, kMaxIndexValues / size);
    const int top_k = block.integer("attention.indexer.top_k", 1, kMaxChosen);
    layer_.indexer = {
        .heads = heads,
        .top_k = top_k,
        .most_keys = std::max(std::max(block.shape.context, loader.max_rows()) / ratio, top_k + 1),
        .query_up = loader.matrix(block.name("indexer.attn_q_b.weight"), rank, heads * size),
        .keys = load("indexer_compressor_", size)};
    // The head weights omit the model's positive constant factor, which cannot change a ranking.
    matrices.push_back(&loader.take(block.name("indexer.proj.weight"), block.hidden_size(), heads));
    queries_.index_heads = loader.shared_activations("index queries", heads * size);
    queries_.index_weights = loader.shared_rows("index weights", heads);
    queries_.chosen = reinterpret_cast<int32_t*>(loader.shared_rows("chosen rows", top_k));
  }

  std::vector<float> bias;
  for (const auto& row : biases) bias.insert(bias.end(), row.begin(), row.end());
  layer_.position_bias = loader.constants(bias);
  layer_.compressing = loader.concatenate(matrices);
  layer_.compressor_state = {static_cast<int>(sizeof(float) * biases.front().size()), 1,
                             layer_.compressor.slots()};
}

void LatentAttention::load_output(const BlockLoader& block) {
  Loader& loader = block.loader;
  groups_ = block.integer("attention.output_group_count", 1, layer_.heads);
  if (layer_.heads % groups_ != 0) {
    block.keys().refuse(Fault::Format, layer_.heads, " heads do not make ", groups_,
                        " equal groups");
  }
  const int rank = read_multiple(block, "attention.output_lora_rank", kGroup, kMaxWidth / groups_);
  const int width = layer_.heads * layer_.size();
  const Tensor& down =
      loader.take(block.name("attn_output_a.weight"), width / groups_, groups_ * rank);
  block.require(loader.traits().latent_attention(layer_, down), "latent attention");
  output_down_ = loader.weight(loader.traits().weight_bytes(down), [&](Backend& backend) {
    return backend.latent().load_groups(down, groups_);
  });
  loader.release(down);
  output_up_ = {
      loader.matrix(block.name("attn_output_b.weight"), groups_ * rank, block.hidden_size())};
  attended_ = loader.shared_activations("attended", width);
  grouped_ = loader.shared_activations("grouped", groups_ * rank);
}

// The layer, with its caches' columns in the finished page table.
LatentLayer LatentAttention::placed(const ModelShape& shape) const {
  LatentLayer layer = layer_;
  int index = first_aux_cache_;
  for (AuxCache* aux_cache : aux_caches_of(layer)) {
    if (aux_cache->row_bytes > 0) *aux_cache = shape.aux_caches[index++];
  }
  return layer;
}

OutputProjection LatentAttention::operator()(const ForwardPass& pass, const Activations& in) const {
  LatentOps& ops = pass.ops.latent();
  const LatentLayer layer = placed(pass.shape);
  ops.project(in, layer, pass.batch, queries_);
  if (layer.indexer.heads > 0) ops.select_top_k(layer.indexer, pass.batch, queries_);
  ops.attend(layer, pass.batch, queries_, *attended_);
  ops.project_groups(*attended_, *output_down_, groups_, pass.rows(), *grouped_);
  return {*grouped_, output_up_};
}

void LatentAttention::cache_context(const ForwardPass& pass, const Activations& context) const {
  LatentLayer layer = placed(pass.shape);
  layer.query_down = nullptr;
  pass.ops.latent().project(context, layer, pass.batch, {});
}

}  // namespace draftline
