#include "tiny_model.h"

#include <cmath>
#include <random>

#include "core/error.h"
#include "gguf_writer.h"

namespace draftline::smoke {
namespace {

constexpr int kFfnWidth = 96;
constexpr int kRank = 32;
constexpr int kConvolutionTaps = 3;
constexpr int kConvolutionGroup = 8;

// Draws weights that keep activations near unit size.
class Drawer {
 public:
  explicit Drawer(uint32_t seed) : random_(seed) {}

  Matrix norm(int size) { return uniform(1, size, 1, 0.5F); }

  Matrix matrix(int rows, int columns, float gain = 1) {
    return uniform(rows, columns, 0, gain * std::sqrt(3.0F / columns));
  }

  Weights stack(int layers) {
    Weights weights{{"output_norm", norm(kWidth)}};
    for (int layer = 0; layer < layers; ++layer) {
      const std::string block = concat("blk.", layer, ".");
      for (const char* name : {"attn_norm", "ffn_norm"}) weights[block + name] = norm(kWidth);
      for (const char* name : {"attn_q_norm", "attn_k_norm"}) {
        weights[block + name] = norm(kHeadSize);
      }
      weights[block + "attn_q"] = matrix(kHeads * kHeadSize, kWidth);
      weights[block + "attn_k"] = matrix(kKvHeads * kHeadSize, kWidth);
      weights[block + "attn_v"] = matrix(kKvHeads * kHeadSize, kWidth);
      weights[block + "attn_output"] = matrix(kWidth, kHeads * kHeadSize);
      weights[block + "ffn_gate"] = matrix(kFfnWidth, kWidth);
      weights[block + "ffn_up"] = matrix(kFfnWidth, kWidth);
      weights[block + "ffn_down"] = matrix(kWidth, kFfnWidth);
    }
    return weights;
  }

  Weights gemma_stack(int layers, int first_global) {
    Weights weights = stack(layers);
    weights["rope_freqs"] = {kGlobalHeadSize / 2, std::vector(kTurningPairs, 1.0F)};
    weights["rope_freqs"].values.resize(kGlobalHeadSize / 2, 1e30F);
    for (int layer = 0; layer < layers; ++layer) {
      const std::string block = concat("blk.", layer, ".");
      const int size = layer < first_global ? kHeadSize : kGlobalHeadSize;
      for (const char* name : {"post_attention_norm", "post_ffw_norm"}) {
        weights[block + name] = norm(kWidth);
      }
      weights[block + "layer_output_scale"] = norm(1);
      weights[block + "attn_q_norm"] = uniform(1, size, 0.15F, 0.1F);  // scores are not scaled
      weights[block + "attn_k_norm"] = norm(size);
      weights[block + "attn_q"] = matrix(kHeads * size, kWidth);
      weights[block + "attn_k"] = matrix(kKvHeads * size, kWidth);
      weights[block + "attn_output"] = matrix(kWidth, kHeads * size);
      if (layer >= first_global) weights.erase(block + "attn_v");
    }
    return weights;
  }

 private:
  // The standard fixes the generator's output, but not that of its distributions.
  Matrix uniform(int rows, int columns, float centre, float radius) {
    Matrix matrix{columns, std::vector<float>(static_cast<size_t>(rows) * columns)};
    for (float& value : matrix.values)
      value = centre + radius * (static_cast<float>(random_()) * 0x1p-31F - 1);
    return matrix;
  }

  std::mt19937 random_;
};

GgufWriter describe_stack(const Weights& weights, const std::string& architecture, int layers) {
  GgufWriter file;
  file.add_text("general.architecture", architecture);
  file.add_integer(architecture + ".block_count", layers);
  file.add_integer(architecture + ".context_length", kContext);
  file.add_integer(architecture + ".embedding_length", kWidth);
  file.add_integer(architecture + ".feed_forward_length", kFfnWidth);
  file.add_integer(architecture + ".attention.head_count", kHeads);
  if (architecture == "lfm2") {
    file.add_integers("lfm2.attention.head_count_kv", {0, kKvHeads, kKvHeads});
    file.add_integer("lfm2.shortconv.l_cache", kConvolutionTaps);
  } else {
    file.add_integer(architecture + ".attention.head_count_kv", kKvHeads);
  }
  file.add_integer(architecture + ".attention.key_length",
                   is_gemma(weights) ? kGlobalHeadSize : kHeadSize);
  file.add_real(architecture + ".attention.layer_norm_rms_epsilon", kEpsilon);
  file.add_real(architecture + ".rope.freq_base", kRopeBase);
  for (const auto& [name, matrix] : weights) {
    const bool base = name.ends_with("_conv_base");
    file.add_tensor(base || name.ends_with(".bias") ? name : name + ".weight", matrix.columns,
                    matrix.values, base ? 2 : 1);
  }
  return file;
}

GgufWriter describe_gemma(const Weights& weights, const std::string& architecture) {
  GgufWriter file = describe_stack(weights, architecture, kTargetLayers);
  file.add_integer(architecture + ".attention.key_length_swa", kHeadSize);
  file.add_real(architecture + ".rope.freq_base_swa", kRopeBase);
  file.add_integer(architecture + ".attention.sliding_window", kTargetWindow);
  file.add_flags(architecture + ".attention.sliding_window_pattern", {true, true, false});
  return file;
}

void add_head(Drawer& draw, Head head, Weights& weights) {
  if (head == Head::Selector) {
    for (int i = 0; i < 2 * kDraftLayers; ++i) {
      const std::string stem = concat("blk.", i / 2, i % 2 == 0 ? ".attn" : ".ffn", "_conv_");
      weights[stem + "base"] = draw.matrix(2 * kConvolutionTaps, kWidth, 4);
      weights[stem + "proj"] =
          draw.matrix(2 * kConvolutionTaps * kWidth / kConvolutionGroup, kWidth, 0.3F);
    }
    weights["selector_hidden"] = draw.matrix(kRank, kWidth);
    weights["selector_predecessor"] = draw.matrix(kVocabulary, kRank, 10);
    weights["selector_successor"] = draw.matrix(kVocabulary, kRank);
  } else if (head == Head::Domino) {
    weights["domino_gru_input"] = draw.matrix(3 * kRank, kWidth);
    weights["domino_gru_state"] = draw.matrix(3 * kRank, kRank);
    weights["domino_down"] = draw.matrix(kRank, kWidth + kRank, 2);
    weights["domino_up"] = draw.matrix(kVocabulary, kRank, 2);
  } else if (head != Head::None) {
    weights["markov_w1"] = draw.matrix(kVocabulary, kRank, 6);
    weights["markov_w2"] = draw.matrix(kVocabulary, kRank, 3);
  }
  if (head == Head::GatedMarkov) {
    weights["markov_gate"] = draw.matrix(kRank, kWidth + kRank);
    weights["markov_gate.bias"] = draw.matrix(1, kRank);
  } else if (head == Head::RnnMarkov) {
    weights["markov_joint"] = draw.matrix(3 * kRank, 2 * kRank + kWidth);
    weights["markov_joint.bias"] = draw.matrix(1, 3 * kRank);
  }
}

}  // namespace

Weights random_target(Family family) {
  Drawer draw(1);
  if (family == Family::Gemma4) {
    Weights weights = draw.gemma_stack(kTargetLayers, kTargetLayers - 1);
    weights["token_embd"] = draw.matrix(kVocabulary, kWidth, 2);
    return weights;
  }
  Weights weights = draw.stack(kTargetLayers);
  weights["token_embd"] = draw.matrix(kVocabulary, kWidth, std::sqrt(float{kWidth}));
  weights["output"] = draw.matrix(kVocabulary, kWidth, 2);
  if (family == Family::Lfm2) {
    for (const std::string name : {"q", "k", "v", "output", "q_norm", "k_norm"}) {
      weights.erase("blk.0.attn_" + name);
    }
    weights["blk.0.shortconv.in_proj"] = draw.matrix(3 * kWidth, kWidth);
    weights["blk.0.shortconv.conv"] = draw.matrix(kWidth, kConvolutionTaps);
    weights["blk.0.shortconv.out_proj"] = draw.matrix(kWidth, kWidth);
  }
  return weights;
}

Weights random_drafter(Head head, Family family) {
  Drawer draw(2);
  Weights weights =
      family == Family::Gemma4 ? draw.gemma_stack(kDraftLayers, 0) : draw.stack(kDraftLayers);
  weights["fc"] = draw.matrix(kWidth, kTaps.size() * kWidth);
  weights["enc.output_norm"] = draw.norm(kWidth);
  add_head(draw, head, weights);
  return weights;
}

void write_target(const Weights& weights, const std::string& path) {
  if (!is_gemma(weights)) {
    const bool recurrent = weights.contains("blk.0.shortconv.conv");
    return describe_stack(weights, recurrent ? "lfm2" : "qwen3", kTargetLayers).write(path);
  }
  GgufWriter file = describe_gemma(weights, "gemma4");
  file.add_real("gemma4.final_logit_softcapping", kSoftcap);
  file.write(path);
}

void write_drafter(const Weights& weights, const Weights& target, const std::string& path) {
  GgufWriter file = describe_stack(weights, "dflash", kDraftLayers);
  file.add_integer("dflash.block_size", kBlockSize);
  file.add_integers("dflash.target_layers", {kTaps.begin(), kTaps.end()});
  file.add_integer("dflash.attention.sliding_window", kWindow);
  file.add_flags("dflash.attention.sliding_window_pattern", {true, false});
  file.add_flags("dflash.attention.causal_pattern", {true, false});
  file.add_integer("tokenizer.ggml.mask_token_id", kMaskToken);
  if (is_gemma(target)) {
    file.add_real("dflash.embedding_scale", std::sqrt(float{kWidth}));
    file.add_real("dflash.final_logit_softcapping", kSoftcap);
  }
  if (weights.contains("selector_hidden")) {
    file.add_integer("dflash.conv_kernel_size", kConvolutionTaps);
    file.add_integer("dflash.conv_group_size", kConvolutionGroup);
    file.add_integer("dflash.selector_rank", kRank);
    file.add_integer("dflash.selector_top_k", 10);
  }
  if (weights.contains("domino_up")) file.add_integer("dflash.domino.plain_prefix", 1);
  file.write(path);
}

void write_mtp(Family family, const std::string& path) {
  Drawer draw(3);
  if (family == Family::Gemma4) {
    Weights weights = draw.gemma_stack(kTargetLayers, kTargetLayers - 1);
    weights["token_embd"] = draw.matrix(kVocabulary, kWidth, 2);
    weights["nextn.pre_projection"] = draw.matrix(kWidth, 2 * kWidth);
    weights["nextn.post_projection"] = draw.matrix(kWidth, kWidth);
    GgufWriter file = describe_gemma(weights, "gemma4-assistant");
    file.add_integer("gemma4-assistant.embedding_length_out", kWidth);
    return file.write(path);
  }
  Weights weights = draw.stack(2);
  for (const std::string block : {"blk.0.", "blk.1."}) {
    weights[block + "attn_q"] = draw.matrix(2 * kHeads * kHeadSize, kWidth);
    weights[block + "post_attention_norm"] = weights.extract(block + "ffn_norm").mapped();
  }
  weights["token_embd"] = draw.matrix(kVocabulary, kWidth, 2);
  weights["blk.1.nextn.eh_proj"] = draw.matrix(kWidth, 2 * kWidth);
  weights["blk.1.nextn.enorm"] = weights["blk.1.nextn.hnorm"] = draw.norm(kWidth);
  GgufWriter file = describe_stack(weights, "qwen35", 2);
  file.add_integer("qwen35.nextn_predict_layers", 1);
  file.add_integer("qwen35.full_attention_interval", 1);
  file.write(path);
}

std::vector<int32_t> random_tokens(int count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kVocabulary);
  return tokens;
}

}  // namespace draftline::smoke
