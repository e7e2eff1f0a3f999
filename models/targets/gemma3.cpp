#include "models/targets/gemma3.h"

#include <cmath>
#include <utility>

#include "models/layers/rope.h"
#include "models/targets/gemma4.h"

namespace draftline {

std::unique_ptr<Target> load_gemma3(Loader& loader, const std::string& prefix) {
  constexpr int kWindowPeriod = 6, kLayersOf27B = 62;
  const Metadata& keys = loader.keys();
  const int layers = read_block_count(keys, prefix);
  Decoder decoder(loader, prefix);
  const BlockLoader first = decoder.next_block(loader);

  AttentionConfig global = load_attention_config(first);
  global.qk_norm = true;
  // llama.cpp's files omit the scale, which is the usual one in every size but this.
  if (layers == kLayersOf27B && !keys.has(prefix + "attention.scale")) {
    const double heads = first.integer("attention.head_count", 1, kMaxHeads);
    global.scale = static_cast<float>(std::sqrt(heads / first.hidden_size()));
  }
  AttentionConfig sliding = global;
  sliding.rope = load_plain_rope(loader, prefix + "rope.freq_base_swa",
                                 prefix + "rope.dimension_count", global.head_size, false);
  for (const int window : read_windows(first, layers, kWindowPeriod)) {
    sliding.window = window < decoder.shape().context ? window : 0;
    decoder.add<Gemma4Layer>(loader, window > 0 ? sliding : global);
  }

  return make_gemma_target(loader, prefix, std::move(decoder));
}

}  // namespace draftline
