#include "models/targets/deepseek4.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "models/layers/language_model.h"
#include "models/layers/latent_attention.h"
#include "models/layers/moe.h"
#include "models/layers/rope.h"
#include "ops/hyper.h"

namespace draftline {
namespace {

constexpr int kMaxIterations = 1000;
constexpr int kSqrtSoftplus = 4;  // in expert_gating_func

// `stem` names three tensors. With no iterations, it is the connection before the head.
HyperConnection load_connection(const BlockLoader& block, const std::string& stem, int iterations,
                                const RmsNorm& norm) {
  Loader& loader = block.loader;
  const double epsilon = block.keys().real(block.prefix + "hyper_connection.epsilon", 0);
  HyperConnection connection{
      .iterations = iterations, .epsilon = static_cast<float>(epsilon), .norm = norm};
  const int logits = connection.logits();
  connection.weights = loader.vector(stem + "fn.weight", kStreams * block.hidden_size(), logits);
  connection.scales = loader.vector(stem + "scale.weight", iterations > 0 ? 3 : 1);
  connection.base = loader.vector(stem + "base.weight", logits);
  return connection;
}

// The key holds one limit, or one for each layer. 0 is none.
GluActivation read_clamp(const BlockLoader& block, const std::string& key) {
  const auto* list = std::get_if<std::vector<double>>(block.keys().find(key));
  if (list && (std::ssize(*list) <= block.index || !((*list)[block.index] >= 0))) {
    block.keys().refuse(Fault::Format, key, " has no usable entry for layer ", block.index);
  }
  const double limit = list ? (*list)[block.index] : block.keys().real(key, 0);
  return {.limit = limit > 0 ? static_cast<float>(limit) : INFINITY};
}

Moe load_deepseek4_moe(const BlockLoader& block, const RmsNorm& norm) {
  const Metadata& keys = block.keys();
  const std::string& prefix = block.prefix;
  const bool hashed = block.index < block.integer("hash_layer_count", 0, kMaxLayers, 0);
  if (hashed && block.shape.vocabulary == 0) {
    keys.refuse(Fault::Unsupported, "a drafter cannot route by token (", prefix,
                "hash_layer_count)");
  }
  Moe moe = load_moe(block, norm,
                     {.gating = read_clamp(block, prefix + "swiglu_clamp_exp"),
                      .scoring = Scoring::SqrtSoftplus,
                      .scale = static_cast<float>(keys.real(prefix + "expert_weights_scale", 0)),
                      .hashed_ids = hashed ? block.shape.vocabulary : 0,
                      .shared = MoeConfig::Shared::Plain});
  if (const std::string key = prefix + "swiglu_clamp_shexp"; keys.has(key)) {
    moe.shared.gating = read_clamp(block, key);
  }
  block.loader.skip(block.name("exp_probs_b_vl."));  // it routes the tokens of images
  return moe;
}

void refuse_variants(const Metadata& keys, const std::string& prefix) {
  const auto require = [&](bool holds, const char* key, const char* wanted) {
    if (!holds) keys.refuse(Fault::Unsupported, prefix, key, " is supported only as ", wanted);
  };
  require(keys.integer(prefix + "hyper_connection.count", 0, kMaxWidth) == kStreams,
          "hyper_connection.count", "4");
  require(!keys.flag(prefix + "hyper_connection.single_pass", false),
          "hyper_connection.single_pass", "false; DeepSeek-V4.1 is another architecture");
  require(keys.integer(prefix + "expert_gating_func", 0, kMaxWidth, kSqrtSoftplus) == kSqrtSoftplus,
          "expert_gating_func", "4, the square root of softplus");
  require(keys.flag(prefix + "expert_weights_norm", true), "expert_weights_norm", "true");
}

class DeepSeekStack final : public LayerStack {
 public:
  // A drafter has no vocabulary.
  DeepSeekStack(Loader& loader, const std::string& prefix, int layers, int vocabulary) {
    const Metadata& keys = loader.keys();
    refuse_variants(keys, prefix);
    shape_.layers = layers;
    shape_.vocabulary = vocabulary;
    const int width = shape_.hidden_size = keys.integer(prefix + "embedding_length", 1, kMaxWidth);
    loader.require(loader.traits().hyper_connections(width), "its hyper-connections");
    shape_.context = read_context_length(keys, prefix);
    shape_.max_rows = loader.max_rows();
    const auto epsilon =
        static_cast<float>(keys.real(prefix + "attention.layer_norm_rms_epsilon", 0));
    const int iterations =
        keys.integer(prefix + "hyper_connection.sinkhorn_iterations", 1, kMaxIterations);

    BlockLoader block{loader, prefix, 0, epsilon, shape_};
    for (; block.index < layers; ++block.index) {
      const RmsNorm ffn_norm = block.norm("ffn_norm");
      layers_.push_back(
          {load_connection(block, block.name("hc_attn_"), iterations, block.norm("attn_norm")),
           LatentAttention(block, vocabulary == 0),
           load_connection(block, block.name("hc_ffn_"), iterations, ffn_norm),
           load_deepseek4_moe(block, ffn_norm)});
    }
    last_ = load_connection(block, "output_hc_", 0, loader.norm("output_norm", width, epsilon));

    streams_ = {loader.rows(kStreams * width), loader.buffer<MixingWeights>(loader.max_rows()),
                loader.rows(width), loader.rows(width)};
    y_ = loader.rows(width);
    normed_ = loader.activations(width);
    if (vocabulary == 0) unnormed_ = loader.activations(width);
  }

  RmsNorm final_norm() const override { return last_.norm; }

  const Activations& forward(Backend& ops, const Weight& embedding, float embedding_scale,
                             const ForwardBatch& batch, const int32_t* tokens,
                             const AuxHidden* aux_hidden) const override {
    const ForwardPass pass{ops, batch, shape_, tokens, streams_.input, *normed_};
    const int rows = pass.rows();
    ops.embed(embedding, tokens, rows, embedding_scale, y_);
    for (int depth = 0; depth < shape_.layers; ++depth) {
      const DeepSeekLayer& layer = layers_[depth];
      connect_at(pass, depth, layer.before_attention, aux_hidden);
      const OutputProjection attention = layer.attention(pass, *normed_);
      ops.hyper().connect({.in = &attention.in, .weight = attention.linear.weight}, streams_,
                          layer.before_experts, rows, *normed_, nullptr);
      ops.moe().forward(layer.experts, {streams_.input, *normed_, tokens, rows}, y_);
    }
    connect_at(pass, shape_.layers, last_, aux_hidden);
    return *normed_;
  }

  const Activations& select(Backend& ops, const int32_t* rows, int count) const override {
    if (unnormed_) ops.rms_norm(streams_.input, rows, count, {}, *unnormed_);
    ops.rms_norm(streams_.input, rows, count, last_.norm, *normed_);
    return *normed_;
  }
  const Activations* unnormed() const override { return unnormed_; }

  void cache_context(Backend& ops, const Activations& context,
                     const ForwardBatch& batch) const override {
    const ForwardPass pass{ops, batch, shape_, nullptr, streams_.input, *normed_};
    for (const DeepSeekLayer& layer : layers_) layer.attention.cache_context(pass, context);
  }

 private:
  struct DeepSeekLayer {
    HyperConnection before_attention;
    LatentAttention attention;
    HyperConnection before_experts;
    Moe experts;
  };

  // Adds y_ to the streams, which have then passed `depth` layers. An auxiliary hidden state is the
  // mean of the streams.
  void connect_at(const ForwardPass& pass, int depth, const HyperConnection& next,
                  const AuxHidden* aux_hidden) const {
    const bool wanted = aux_hidden && std::ranges::count(aux_hidden->depths, depth) > 0;
    pass.ops.hyper().connect({.values = y_, .embedding = depth == 0}, streams_, next, pass.rows(),
                             *normed_, wanted ? y_ : nullptr);
    if (wanted) aux_hidden->store_floats(pass.ops, depth, y_, pass.values());
    for (int i = 0; wanted && aux_hidden->out && i < std::ssize(aux_hidden->depths); ++i) {
      if (aux_hidden->depths[i] != depth) continue;
      pass.ops.store_activations(y_, pass.rows(), shape_.hidden_size, aux_hidden->scale,
                                 *aux_hidden->out, i * shape_.hidden_size);
    }
  }

  std::vector<DeepSeekLayer> layers_;
  HyperConnection last_;

  ResidualStreams streams_;
  float* y_;                         // [rows][hidden_size]: the embedding, or the experts' result
  Activations* normed_;              // [rows][hidden_size]
  Activations* unnormed_ = nullptr;  // [rows][hidden_size]
};

}  // namespace

std::unique_ptr<Target> load_deepseek4(Loader& loader, const std::string& prefix) {
  const Metadata& keys = loader.keys();
  // ds4's files count a block for multi-token prediction that they do not hold.
  const int blocks = read_block_count(keys, prefix);
  int layers = blocks;
  if (loader.has(concat("blk.", blocks - 1, ".nextn.eh_proj.weight"))) {
    layers -= keys.integer(prefix + "nextn_predict_layers", 0, blocks - 1);
  }
  for (int block = layers; block < blocks; ++block) loader.skip(concat("blk.", block, "."));

  const EmbeddingAndHead lm(loader, keys.integer(prefix + "embedding_length", 1, kMaxWidth));
  return make_target(std::make_unique<DeepSeekStack>(loader, prefix, layers, lm.vocabulary), lm);
}

std::unique_ptr<LayerStack> load_deepseek4_stages(Loader& loader) {
  return std::make_unique<DeepSeekStack>(loader, "dflash.",
                                         read_block_count(loader.keys(), "dflash."), 0);
}

}  // namespace draftline
