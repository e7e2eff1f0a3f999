// Maps the keys and tensor names of Ollama's exports to llama.cpp's, one architecture at a time.
// Only the Loader's view changes: the file is never written.
#include "models/dialects/ollama_file.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <utility>

#include "models/layers/decoder.h"

namespace draftline {
namespace {

using namespace std::string_view_literals;
using Entries = Metadata::Entries;
using Renames = std::initializer_list<std::pair<const char*, const char*>>;  // Ollama's name first

void alias_in_blocks(Loader& loader, const std::string& prefix, Renames tensors) {
  const int blocks = read_block_count(loader.keys(), prefix);
  for (int i = 0; i < blocks; ++i) {
    for (const auto& [stored, name] : tensors) {
      loader.alias(concat("blk.", i, ".", name), concat("blk.", i, ".", stored));
    }
  }
}

void rename_keys(Entries& entries, const std::string& prefix, Renames keys) {
  for (const auto& [stored, name] : keys) {
    if (auto entry = entries.extract(prefix + stored)) {
      entries.try_emplace(prefix + name, std::move(entry.mapped()));
    }
  }
}

// Ollama writes zero or nothing for a RoPE setting that the checkpoint lacks.
void drop_unset_scaling(Entries& entries, const std::string& prefix) {
  std::erase_if(entries, [scaling = prefix + "rope.scaling."](const auto& entry) {
    const auto& [key, value] = entry;
    return key.starts_with(scaling) &&
           (value == Value(0.0) || value == Value(""sv) || value == Value("default"sv));
  });
}

// Early exports leave out the values that all sizes of Gemma 3 share.
void translate_gemma3(Loader& loader) {
  const Metadata& keys = loader.keys();
  constexpr const char* kEpsilon = "gemma3.attention.layer_norm_rms_epsilon";
  constexpr const char* kMarks[] = {"gemma3.vision.block_count", "gemma3.mm.tokens_per_image",
                                    "gemma3.rope.global.freq_base",
                                    "tokenizer.ggml.add_padding_token"};
  if (keys.has(kEpsilon) && std::ranges::none_of(kMarks, [&](auto key) { return keys.has(key); }))
    return;
  Entries entries = keys.entries();
  rename_keys(entries, "gemma3.rope.",
              {{"global.freq_base", "freq_base"}, {"local.freq_base", "freq_base_swa"}});
  entries.try_emplace(kEpsilon, 1e-6);
  entries.try_emplace("gemma3.rope.freq_base", 1e6);
  // The sizes with this context reach it by linear scaling.
  if (keys.integer("gemma3.context_length", 1, kMaxContext) >= 131072) {
    entries.try_emplace("gemma3.rope.scaling.factor", 8.0);
  }
  loader.replace_keys(std::move(entries));
}

void translate_mistral3(Loader& loader) {
  const std::string prefix = "mistral3.";
  Entries entries = loader.keys().entries();
  drop_unset_scaling(entries, prefix);
  rename_keys(entries, prefix,
              {{"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"},
               {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"},
               {"rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"},
               {"rope.scaling_beta", "attention.temperature_scale"}});
  if (const std::string key = prefix + "rope.scaling.mscale"; loader.keys().real(key, 0, 1) == 1) {
    entries.erase(key);
  }
  loader.replace_keys(std::move(entries));
}

void translate_gpt_oss(Loader& loader) {
  const std::string stored = "gptoss.", prefix = "gpt-oss.";
  Entries entries = loader.keys().entries();
  for (const auto& [key, value] : loader.keys().entries()) {
    if (key.starts_with(stored)) entries[prefix + key.substr(stored.size())] = value;
  }
  entries["general.architecture"] = "gpt-oss"sv;
  drop_unset_scaling(entries, prefix);
  entries.try_emplace(prefix + "rope.scaling.type", "yarn"sv);
  entries.try_emplace(prefix + "expert_feed_forward_length",
                      int64_t{loader.rows_of("blk.0.ffn_gate_exps.weight")});
  loader.replace_keys(std::move(entries));
  alias_in_blocks(loader, prefix,
                  {{"attn_out.weight", "attn_output.weight"},
                   {"attn_out.bias", "attn_output.bias"},
                   {"attn_sinks", "attn_sinks.weight"},
                   {"ffn_norm.weight", "post_attention_norm.weight"}});
}

void translate_qwen35(Loader& loader, const std::string& prefix) {
  const bool reordered = prefix != "qwen3next.";
  if (const std::string key = prefix + "ssm.v_head_reordered";
      loader.keys().flag(key, reordered) != reordered) {
    loader.keys().refuse(Fault::Unsupported, "value heads in the order that ", key,
                         " states are not supported");
  }
  alias_in_blocks(loader, prefix, {{"ssm_dt", "ssm_dt.bias"}});
  loader.skip("mtp.");
}

// Early exports give the FFN's size as the config does, before LFM2 adjusts it.
void translate_lfm2(Loader& loader) {
  if (!loader.has("output_norm.weight")) return;
  Entries entries = loader.keys().entries();
  entries["lfm2.feed_forward_length"] = int64_t{loader.rows_of("blk.0.ffn_gate.weight")};
  loader.replace_keys(std::move(entries));
}

}  // namespace

void translate_ollama(Loader& loader) {
  for (const char* tower : {"v.", "a.", "mm.", "model.vision_tower."}) loader.skip(tower);
  const std::string name = loader.keys().text("general.architecture"), prefix = name + ".";
  if (name == "gemma3") {
    translate_gemma3(loader);
  } else if (name == "gemma4") {
    alias_in_blocks(loader, prefix, {{"ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"}});
  } else if (name == "mistral3") {
    translate_mistral3(loader);
  } else if (name == "gptoss") {
    translate_gpt_oss(loader);
  } else if (name == "qwen35" || name == "qwen35moe" || name == "qwen3next") {
    translate_qwen35(loader, prefix);
  } else if (name == "lfm2") {
    translate_lfm2(loader);
  }
}

}  // namespace draftline
