#include "models/targets/gemma4.h"

#include <cmath>
#include <utility>

#include "models/layers/language_model.h"
#include "models/layers/rope.h"

namespace draftline {
namespace {

constexpr int kMaxLayerInput = 4096;

int read_gemma4_window(const Block& block) {
  return block.integer("attention.sliding_window", 1, kMaxContext);
}

}  // namespace

AttentionStyle load_gemma4_style(const Block& block, bool sliding) {
  AttentionStyle style;
  if (sliding) {
    style.head_size = read_head_size(block, "_swa");
    style.rope = load_plain_rope(block.loader, block.prefix + "rope.freq_base_swa",
                                 block.prefix + "rope.dimension_count_swa", style.head_size, false);
    style.window = read_gemma4_window(block);
  } else {
    style = load_attention_style(block);
  }
  const double scale = block.keys().real(block.prefix + "attention.scale", 0, 0);
  style.scale = scale > 0 ? static_cast<float>(scale) : 1;
  style.qk_norm = style.values_from_keys = true;
  style.v_norm = {block.loader.constants(std::vector(style.head_size, 1.0F)), block.epsilon};
  return style;
}

Gemma4Layer::Gemma4Layer(const Block& block, const AttentionStyle& style,
                         std::optional<int> shared_cache,
                         const std::optional<PerLayerEmbeddings>& inputs)
    : attention_(block, style, shared_cache),
      ffn_norm_(block.norm("ffn_norm")),
      mlp_(block, kGelu),
      after_attention_{block.norm("post_attention_norm")},
      after_ffn_{block.norm("post_ffw_norm")} {
  if (has_moe(block.loader, block.name(""))) load_experts(block);
  if (inputs) {
    input_.emplace(block, *inputs);
    after_input_.norm = block.norm("post_norm");
  }
  if (const std::string scale = "layer_output_scale.weight"; block.has(scale)) {
    (inputs ? after_input_ : after_ffn_).scale = block.loader.host_vector(block.name(scale), 1)[0];
  }
}

void Gemma4Layer::load_experts(const Block& block) {
  Loader& loader = block.loader;
  const int width = block.hidden_size();
  // Other families do without these, so load_moe would not miss them.
  for (const char* scale : {"ffn_gate_inp.scale", "ffn_down_exps.scale"}) {
    loader.find(block.name(scale));
  }
  const RmsNorm norm = block.norm("pre_ffw_norm_2");
  experts_ = {norm, load_moe(loader, block.prefix, block.name(""), width, norm, {kGelu}),
              loader.shared_activations("expert input", width), loader.shared_rows("mixed", width)};
  after_ffn_.parallel = experts_->mixed;
  after_ffn_.own_norm = block.norm("post_ffw_norm_1");
  after_ffn_.parallel_norm = block.norm("post_ffw_norm_2");
}

void Gemma4Layer::run(const Pass& pass, const RmsNorm& next) const {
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

std::unique_ptr<Target> load_gemma4(Loader& loader) {
  const Metadata& keys = loader.keys();
  const int layers = read_block_count(keys, "gemma4.");
  const std::vector<bool> slides = keys.flags("gemma4.attention.sliding_window_pattern", layers);
  const int owners = layers - keys.integer("gemma4.attention.shared_kv_layers", 0, layers, 0);

  Decoder decoder(loader, "gemma4.");
  const Block first = decoder.next_block(loader);
  struct Kind {
    AttentionStyle style;
    std::optional<int> last_cache;
  } global{load_gemma4_style(first, false)}, sliding{load_gemma4_style(first, true)};
  std::optional<PerLayerEmbeddings> inputs;
  if (const int size = first.integer("embedding_length_per_layer_input", 0, kMaxLayerInput, 0)) {
    inputs.emplace(first, layers, size);
  }

  for (int i = 0; i < layers; ++i) {
    Kind& kind = slides[i] ? sliding : global;
    if (slides[i] && read_gemma4_window(decoder.next_block(loader)) != kind.style.window) {
      keys.refuse(Fault::Unsupported, "gemma4.attention.sliding_window varies from layer to layer");
    }
    if (i < owners) {
      decoder.add<Gemma4Layer>(loader, kind.style, std::nullopt, inputs);
      kind.last_cache = decoder.shape().cache.back().table_column;
    } else if (kind.last_cache) {
      decoder.add<Gemma4Layer>(loader, kind.style, kind.last_cache, inputs);
    } else {
      keys.refuse(Fault::Format, "layer ", i, " shares keys, but no layer of its kind makes any");
    }
  }

  Ends ends(loader, first.hidden_size());
  ends.embedding_scale = std::sqrt(static_cast<float>(first.hidden_size()));
  ends.softcap = static_cast<float>(keys.real("gemma4.final_logit_softcapping", 0, 0));
  return make_target(std::move(decoder), ends);
}

}  // namespace draftline
