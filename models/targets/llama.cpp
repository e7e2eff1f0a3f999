#include "models/targets/llama.h"

#include <utility>

#include "models/layers/language_model.h"
#include "models/layers/rope.h"

namespace draftline {
namespace {

// Which layers have RoPE.
std::vector<bool> read_rope_pattern(const BlockLoader& block, int layers, int nope_interval) {
  const std::string key = block.prefix + "attention.rope_pattern";
  if (nope_interval > 0 && block.keys().has(key)) return block.keys().flags(key, layers);
  std::vector<bool> rotates;
  for (int i = 1; i <= layers; ++i) rotates.push_back(nope_interval == 0 || i % nope_interval != 0);
  return rotates;
}

}  // namespace

std::unique_ptr<Target> load_llama(Loader& loader, const std::string& prefix,
                                   const LlamaFamily& family) {
  using enum LlamaFamily::QkNorm;
  const int layers = count_target_layers(loader, prefix);
  Decoder decoder(loader, prefix);
  const BlockLoader first = decoder.next_block(loader);
  AttentionConfig config = load_attention_config(first, family.interleaved_rope);
  config.qk_norm =
      family.qk_norm == InSomeModels ? first.has("attn_q_norm.weight") : family.qk_norm == Yes;
  config.sinks = family.sinks;
  if (family.query_temperature) config.temperature = read_query_temperature(loader.keys(), prefix);
  const std::vector<int> windows = family.sliding_window
                                       ? read_windows(first, layers, family.window_period)
                                       : std::vector(layers, 0);
  const std::vector<bool> rotates = read_rope_pattern(first, layers, family.nope_interval);
  const Rope rope = config.rope;
  for (int i = 0; i < layers; ++i) {
    // A window that holds the whole context would only cost checkpoints.
    config.window = windows[i] < decoder.shape().context ? windows[i] : 0;
    config.rope = rotates[i] ? rope : Rope{};
    decoder.add<LlamaLayer>(loader, config, family.ffn);
  }
  const EmbeddingAndHead lm(loader, first.hidden_size());
  return make_target(std::move(decoder), lm);
}

}  // namespace draftline
