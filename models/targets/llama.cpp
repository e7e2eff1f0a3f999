#include "models/targets/llama.h"

#include <utility>

#include "models/layers/language_model.h"

namespace draftline {
namespace {

// Each layer's window. 0 is unlimited, as is a window that holds the whole context.
std::vector<int> read_windows(const Metadata& keys, const std::string& prefix, int layers,
                              int context) {
  const std::string key = prefix + "attention.sliding_window";
  const int window = keys.integer(key, 0, kAnyCount, 0);
  if (window == 0 || window >= context) return std::vector(layers, 0);
  if (!keys.has(key + "_pattern")) return std::vector(layers, window);
  std::vector<int> windows;
  for (const bool slides : keys.flags(key + "_pattern", layers))
    windows.push_back(slides ? window : 0);
  return windows;
}

}  // namespace

std::unique_ptr<Target> load_llama(Loader& loader, const std::string& prefix, LlamaFamily family) {
  const Metadata& keys = loader.keys();
  const int layers = read_block_count(keys, prefix);
  Decoder decoder(loader, prefix);
  AttentionConfig config =
      load_attention_config(decoder.next_block(loader), family.interleaved_rope);
  config.qk_norm = family.qk_norm;
  const std::vector<int> windows = family.sliding_window
                                       ? read_windows(keys, prefix, layers, decoder.shape().context)
                                       : std::vector(layers, 0);
  const Rope rope = config.rope;
  for (int i = 0; i < layers; ++i) {
    config.window = windows[i];
    config.rope = family.nope_interval && (i + 1) % family.nope_interval == 0 ? Rope{} : rope;
    decoder.add<LlamaLayer>(loader, config);
  }
  const EmbeddingAndHead lm(loader, decoder.shape().hidden_size);
  return make_target(std::move(decoder), lm);
}

}  // namespace draftline
