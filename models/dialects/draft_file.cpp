// Maps lucebox's drafter files to llama.cpp's keys and tensor names, and applies the user's
// overrides. Only the Loader's view changes.
#include "models/dialects/draft_file.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "models/layers/layer.h"

namespace draftline {
namespace {

constexpr std::string_view kGemmaDialect = "gemma4-dflash-draft";
constexpr std::string_view kDialects[] = {"qwen35-dflash-draft", kGemmaDialect, "dflash-draft"};

Metadata::Entries renamed_keys(const Metadata& keys, const std::string& prefix) {
  Metadata::Entries entries;
  for (const auto& [key, value] : keys.entries()) {
    std::string name = key;
    if (key == prefix + "dflash.mask_token_id") {
      name = "tokenizer.ggml.mask_token_id";
    } else if (key.starts_with(prefix + "dflash.")) {
      name = key.substr(prefix.size());
    } else if (key.starts_with(prefix)) {
      name = "dflash." + key.substr(prefix.size());
    }
    entries.try_emplace(name, value);
  }
  return entries;
}

// The file names the layers whose output is read, or else leaves them to be spread evenly.
std::vector<int64_t> aux_depths(const Loader& loader, const Target* target) {
  const Metadata& keys = loader.keys();
  std::vector<int64_t> depths;
  if (keys.has("dflash.target_layer_ids")) {
    for (const int id : keys.integers("dflash.target_layer_ids", 0, kAnyCount - 1)) {
      depths.push_back(id + 1);
    }
    return depths;
  }
  const int width = keys.integer("dflash.embedding_length", 1, kAnyCount);
  const int count = loader.columns_of("fc.weight", kAnyCount) / width;
  if (count < 2 || count > kMaxLayers) {
    keys.refuse(Fault::Format, "it lists no target_layer_ids, and ", count, " taps imply none");
  }
  const int64_t step = target ? std::max(target->shape().layers - 2, 0) / (count - 1) : 0;
  for (int i = 0; i < count; ++i) depths.push_back(2 + i * step);
  return depths;
}

}  // namespace

bool is_lucebox(const Metadata& keys) {
  return std::ranges::count(kDialects, keys.text("general.architecture")) > 0;
}

void translate_lucebox(Loader& loader, const Target* target) {
  const std::string dialect = loader.keys().text("general.architecture");
  loader.replace_keys(renamed_keys(loader.keys(), dialect + "."));
  const Metadata& keys = loader.keys();
  const int layers = keys.integer("dflash.block_count", 1, kMaxLayers);

  for (const char* stem : {"dflash.", "dflash_"}) {
    loader.alias("fc.weight", concat(stem, "fc.weight"));
    loader.alias("enc.output_norm.weight", concat(stem, "hidden_norm.weight"));
  }
  for (int layer = 0; layer < layers; ++layer) {
    loader.alias(concat("blk.", layer, ".ffn_norm.weight"),
                 concat("blk.", layer, ".post_attention_norm.weight"));
  }

  Metadata::Entries entries = keys.entries();
  entries["dflash.target_layers"] = aux_depths(loader, target);
  entries.try_emplace("dflash.context_length", int64_t{kMaxContext});
  if (dialect == kGemmaDialect) {
    const int width = keys.integer("dflash.embedding_length", 1, kAnyCount);
    entries.try_emplace("dflash.embedding_scale", std::sqrt(width));
  }
  // The checkpoints behind these files slide in every layer but the last, and are causal there.
  if (keys.integer("dflash.attention.sliding_window", 0, kMaxContext, 0) > 0) {
    std::vector<bool> sliding(layers, true);
    sliding.back() = false;
    const Value pattern =
        entries.try_emplace("dflash.attention.sliding_window_pattern", sliding).first->second;
    if (!keys.has("dflash.attention.causal")) {
      entries.try_emplace("dflash.attention.causal_pattern", pattern);
    }
  }
  loader.replace_keys(std::move(entries));
}

void override_keys(Loader& loader, const DraftOptions& options) {
  const Metadata& keys = loader.keys();
  Metadata::Entries entries = keys.entries();
  if (options.window) {
    entries["dflash.attention.sliding_window"] = int64_t{*options.window};
    entries.erase("dflash.attention.sliding_window_pattern");
  }
  if (options.causal) {
    entries["dflash.attention.causal"] = *options.causal;
    entries.erase("dflash.attention.causal_pattern");
  }
  if (options.embedding_scale) entries["dflash.embedding_scale"] = *options.embedding_scale;
  if (options.yarn_factor) {
    const std::string scaling = "dflash.rope.scaling.";
    const int trained = keys.integer(scaling + "original_context_length", 1, kAnyCount,
                                     keys.integer("dflash.context_length", 1, kMaxContext));
    entries[scaling + "type"] = std::string_view("yarn");
    entries[scaling + "factor"] = *options.yarn_factor;
    entries[scaling + "original_context_length"] = int64_t{options.yarn_context.value_or(trained)};
    entries.erase(scaling + "yarn_attn_factor");  // it belonged to the file's own factor
  }
  loader.replace_keys(std::move(entries));
}

}  // namespace draftline
