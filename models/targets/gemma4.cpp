#include "models/targets/gemma4.h"

#include <cmath>
#include <utility>

#include "models/layers/language_model.h"
#include "models/layers/rope.h"

namespace draftline {
namespace {

constexpr int kMaxLayerInput = 4096;

int read_gemma4_window(const BlockLoader& block) {
  return block.integer("attention.sliding_window", 1, kMaxContext);
}

}  // namespace

AttentionConfig load_gemma4_attention(const BlockLoader& block, bool sliding) {
  AttentionConfig config;
  if (sliding) {
    config.head_size = read_head_size(block, "_swa");
    config.rope =
        load_plain_rope(block.loader, block.prefix + "rope.freq_base_swa",
                        block.prefix + "rope.dimension_count_swa", config.head_size, false);
    config.window = read_gemma4_window(block);
  } else {
    config = load_attention_config(block);
  }
  const double scale = block.keys().real(block.prefix + "attention.scale", 0, 0);
  config.scale = scale > 0 ? static_cast<float>(scale) : 1;
  config.qk_norm = config.values_from_keys = true;
  config.v_norm = {block.loader.constants(std::vector(config.head_size, 1.0F)), block.epsilon};
  return config;
}

Gemma4Layer::Gemma4Layer(const BlockLoader& block, const AttentionConfig& config,
                         std::optional<int> shared_cache,
                         const std::optional<PerLayerEmbeddings>& inputs)
    : attention_(block, config, shared_cache),
      ffn_norm_(block.norm("ffn_norm")),
      mlp_(block, kGelu),
      after_attention_{block.norm("post_attention_norm")},
      after_ffn_{block.norm("post_ffw_norm")} {
  block.require(block.loader.traits().sandwich_norm(block.hidden_size()), "sandwich norms");
  if (has_moe(block)) load_experts(block);
  if (inputs) {
    input_.emplace(block, *inputs);
    after_input_.norm = block.norm("post_norm");
  }
  if (const std::string scale = "layer_output_scale.weight"; block.has(scale)) {
    (inputs ? after_input_ : after_ffn_).scale = block.loader.host_vector(block.name(scale), 1)[0];
  }
}

void Gemma4Layer::load_experts(const BlockLoader& block) {
  Loader& loader = block.loader;
  const int width = block.hidden_size();
  // Other families do without these, so load_moe would not miss them.
  for (const char* scale : {"ffn_gate_inp.scale", "ffn_down_exps.scale"}) {
    loader.find(block.name(scale));
  }
  const RmsNorm norm = block.norm("pre_ffw_norm_2");
  experts_ = {norm, load_moe(block, norm, {kGelu}),
              loader.shared_activations("expert input", width), loader.shared_rows("mixed", width)};
  after_ffn_.parallel = experts_->mixed;
  after_ffn_.own_norm = block.norm("post_ffw_norm_1");
  after_ffn_.parallel_norm = block.norm("post_ffw_norm_2");
}

void Gemma4Layer::run(const ForwardPass& pass, const RmsNorm& next) const {
  if (input_) input_->prepare(pass);
  pass.add(attention_(pass, pass.normed), after_attention_, ffn_norm_);
  if (experts_) {
    const auto& [norm, moe, normed, mixed] = *experts_;
    pass.ops.rms_norm(pass.x, nullptr, pass.rows(), norm, *normed);
    pass.ops.moe().forward(moe, {pass.x, *normed, pass.tokens, pass.rows()}, mixed);
  }
  pass.add(mlp_(pass, pass.normed), after_ffn_, next);
  if (input_) pass.add((*input_)(pass), after_input_, next);
}

std::unique_ptr<Target> load_gemma4(Loader& loader, const std::string& prefix) {
  const Metadata& keys = loader.keys();
  const int layers = read_block_count(keys, prefix);
  const std::vector<bool> slides = keys.flags(prefix + "attention.sliding_window_pattern", layers);
  const int owners = layers - keys.integer(prefix + "attention.shared_kv_layers", 0, layers, 0);

  Decoder decoder(loader, prefix);
  const BlockLoader first = decoder.next_block(loader);
  struct Kind {
    AttentionConfig config;
    std::optional<int> last_cache;
  } global{load_gemma4_attention(first, false)}, sliding{load_gemma4_attention(first, true)};
  std::optional<PerLayerEmbeddings> inputs;
  if (const int size = first.integer("embedding_length_per_layer_input", 0, kMaxLayerInput, 0)) {
    inputs.emplace(first, layers, size);
  }

  for (int i = 0; i < layers; ++i) {
    Kind& kind = slides[i] ? sliding : global;
    if (slides[i] && read_gemma4_window(decoder.next_block(loader)) != kind.config.window) {
      keys.refuse(Fault::Unsupported,
                  prefix + "attention.sliding_window varies from layer to layer");
    }
    if (i < owners) {
      decoder.add<Gemma4Layer>(loader, kind.config, std::nullopt, inputs);
      kind.last_cache = decoder.shape().cache.back().table_column;
    } else if (kind.last_cache) {
      decoder.add<Gemma4Layer>(loader, kind.config, kind.last_cache, inputs);
    } else {
      keys.refuse(Fault::Format, "layer ", i, " shares keys, but no layer of its kind makes any");
    }
  }

  return make_gemma_target(loader, prefix, std::move(decoder));
}

std::unique_ptr<Target> make_gemma_target(Loader& loader, const std::string& prefix,
                                          Decoder decoder) {
  const int width = decoder.shape().hidden_size;
  EmbeddingAndHead lm(loader, width);
  lm.embedding_scale = std::sqrt(static_cast<float>(width));
  lm.softcap = static_cast<float>(loader.keys().real(prefix + "final_logit_softcapping", 0, 0));
  return make_target(std::move(decoder), lm);
}

}  // namespace draftline
