#include "models/targets/llama.h"

#include <utility>

#include "models/layers/language_model.h"

namespace draftline {
namespace {

struct Family {
  bool interleaved_rope = false;
  bool qk_norm = false;
};

std::unique_ptr<Target> load(Loader& loader, const std::string& prefix, Family family) {
  const Metadata& keys = loader.keys();
  const int layers = read_block_count(keys, prefix);
  Decoder decoder(loader, prefix);
  AttentionStyle style = load_attention_style(decoder.next_block(loader), family.interleaved_rope);
  style.qk_norm = family.qk_norm;
  for (int i = 0; i < layers; ++i) decoder.add<LlamaLayer>(loader, style);
  const Ends ends(loader, decoder.shape().hidden_size);
  return make_target(std::move(decoder), ends);
}

}  // namespace

std::unique_ptr<Target> load_llama(Loader& loader) {
  return load(loader, "llama.", {.interleaved_rope = true});
}

std::unique_ptr<Target> load_qwen2(Loader& loader) { return load(loader, "qwen2.", {}); }

std::unique_ptr<Target> load_qwen3(Loader& loader) {
  return load(loader, "qwen3.", {.qk_norm = true});
}

std::unique_ptr<Target> load_qwen3moe(Loader& loader) {
  return load(loader, "qwen3moe.", {.qk_norm = true});
}

}  // namespace draftline
