// Maps the keys and tensor names of ds4's DSpark file to llama.cpp's. Only the Loader's view
// changes.
#include "models/dialects/deepseek4_file.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "models/layers/layer.h"

namespace draftline {
namespace {

void alias_tensors(Loader& loader, int stages) {
  for (int stage = 0; stage < stages; ++stage) {
    const auto alias = [&](const std::string& name) {
      loader.alias(concat("blk.", stage, ".", name), concat("mtp.", stage, ".", name));
    };
    for (const char* stem :
         {"attn_norm",      "attn_sinks",     "attn_q_a",      "attn_q_a_norm", "attn_q_b",
          "attn_kv",        "attn_kv_a_norm", "attn_output_a", "attn_output_b", "hc_attn_fn",
          "hc_attn_base",   "hc_attn_scale",  "hc_ffn_fn",     "hc_ffn_base",   "hc_ffn_scale",
          "ffn_norm",       "ffn_gate_inp",   "ffn_gate_exps", "ffn_up_exps",   "ffn_down_exps",
          "ffn_gate_shexp", "ffn_up_shexp",   "ffn_down_shexp"}) {
      alias(concat(stem, ".weight"));
    }
    alias("exp_probs_b.bias");
  }
  loader.alias("fc.weight", "mtp.0.main_proj.weight");
  loader.alias("enc.output_norm.weight", "mtp.0.main_norm.weight");
  for (const auto& [name, stored] : {std::pair{"output_norm", "norm"},
                                     {"output_hc_fn", "hc_head_fn"},
                                     {"output_hc_base", "hc_head_base"},
                                     {"output_hc_scale", "hc_head_scale"},
                                     {"markov_w1", "markov_head.markov_w1"},
                                     {"markov_w2", "markov_head.markov_w2"},
                                     {"conf_proj", "confidence_head.proj"}}) {
    loader.alias(concat(name, ".weight"), concat("mtp.", stages - 1, ".", stored, ".weight"));
  }
}

// The stages are like the target's last layer, except that they neither compress nor hash.
Metadata::Entries target_keys(const Metadata& own, const Target& target, int stages) {
  const std::string prefix = "deepseek4.";
  const Metadata& keys = target.stored_keys();
  if (const std::string name = keys.text("general.architecture"); name + "." != prefix) {
    own.refuse(Fault::Mismatch, "this drafter takes its sizes from a deepseek4 target, not a ",
               name);
  }
  Metadata::Entries entries;
  for (const auto& [key, value] : keys.entries()) {
    if (!key.starts_with(prefix)) continue;
    Value& copy = entries["dflash." + key.substr(prefix.size())] = value;
    if (auto* limits = std::get_if<std::vector<double>>(&copy); limits && !limits->empty()) {
      limits->assign(stages, double{limits->back()});
    }
  }
  entries.erase("dflash.attention.compress_ratios");
  entries.erase("dflash.hash_layer_count");
  return entries;
}

// With no target the file is only checked. Its tensors give the sizes, and the rest are Flash's.
Metadata::Entries implied_keys(const Loader& loader) {
  const auto size = [&](const char* stem, int axis) {
    return std::clamp<int64_t>(loader.find(concat("blk.0.", stem, ".weight")).shape[axis], 1,
                               kMaxWidth);
  };
  const int64_t groups = std::max<int64_t>(size("attn_q_b", 1) / size("attn_output_a", 0), 1);
  return {{"dflash.context_length", int64_t{1} << 20},
          {"dflash.embedding_length", size("attn_kv", 0)},
          {"dflash.attention.head_count", size("attn_sinks", 0)},
          {"dflash.attention.key_length", size("attn_kv", 1)},
          {"dflash.attention.q_lora_rank", size("attn_q_a", 1)},
          {"dflash.attention.output_group_count", groups},
          {"dflash.attention.output_lora_rank", size("attn_output_a", 1) / groups},
          {"dflash.attention.sliding_window", int64_t{128}},
          {"dflash.attention.layer_norm_rms_epsilon", 1e-6},
          {"dflash.rope.dimension_count", std::min<int64_t>(size("attn_kv", 1), 64)},
          {"dflash.hyper_connection.count", int64_t{4}},
          {"dflash.hyper_connection.sinkhorn_iterations", int64_t{20}},
          {"dflash.hyper_connection.epsilon", 1e-6},
          {"dflash.expert_count", size("ffn_gate_inp", 1)},
          {"dflash.expert_used_count", std::min<int64_t>(size("ffn_gate_inp", 1), 6)},
          {"dflash.expert_feed_forward_length", size("ffn_down_exps", 0)},
          {"dflash.expert_shared_feed_forward_length", size("ffn_down_shexp", 0)},
          {"dflash.expert_weights_scale", 1.5},
          {"dflash.swiglu_clamp_exp", 10.0}};
}

}  // namespace

bool is_ds4_drafter(const Metadata& keys) {
  return keys.text("general.architecture") == "deepseek4-dspark";
}

void translate_ds4_drafter(Loader& loader, const Target* target) {
  const Metadata& keys = loader.keys();
  const std::string prefix =
      keys.has("deepseek4.dspark.block_size") ? "deepseek4.dspark." : "dspark.";
  const int stages = keys.integer(
      prefix + (keys.has(prefix + "n_layers") && !keys.has(prefix + "stage_count") ? "n_layers"
                                                                                   : "stage_count"),
      1, kMaxLayers);
  alias_tensors(loader, stages);

  Metadata::Entries entries = target ? target_keys(keys, *target, stages) : implied_keys(loader);
  std::vector<int64_t> depths;  // the file names the layers whose output is read
  for (const int layer : keys.integers(prefix + "target_layer_ids", 0, kMaxLayers)) {
    depths.push_back(layer + 1);
  }
  entries["dflash.target_layers"] = depths;
  entries["dflash.block_count"] = int64_t{stages};
  entries["dflash.block_size"] = int64_t{keys.integer(prefix + "block_size", 2, kMaxDrafts + 1)};
  entries["tokenizer.ggml.mask_token_id"] =
      int64_t{keys.integer(prefix + "noise_token_id", 0, kAnyCount)};
  loader.replace_keys(std::move(entries));
}

}  // namespace draftline
