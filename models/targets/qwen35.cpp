#include "models/targets/qwen35.h"

#include <utility>

#include "models/layers/delta_net.h"
#include "models/layers/language_model.h"

namespace draftline {
namespace {

std::vector<bool> recurrent_layers(const Metadata& keys, const std::string& prefix) {
  const int blocks = read_block_count(keys, prefix);
  const std::string listed = prefix + "attention.recurrent_layers";
  if (keys.has(listed)) return keys.flags(listed, blocks);
  const int interval = keys.integer(prefix + "full_attention_interval", 1, kMaxLayers + 1, 4);
  std::vector<bool> recurrent(blocks);
  for (int i = 0; i < blocks; ++i) recurrent[i] = (i + 1) % interval != 0;
  return recurrent;
}

}  // namespace

// rope.dimension_sections is M-RoPE's, for images. For text it is plain RoPE.
AttentionConfig load_qwen35_attention(const BlockLoader& block) {
  AttentionConfig config = load_attention_config(block);
  config.qk_norm = config.gated = true;
  return config;
}

std::unique_ptr<Target> load_qwen35(Loader& loader, const std::string& prefix) {
  const int layers = count_target_layers(loader, prefix);
  const std::vector<bool> recurrent = recurrent_layers(loader.keys(), prefix);
  Decoder decoder(loader, prefix);
  const AttentionConfig attention = load_qwen35_attention(decoder.next_block(loader));
  const GatedDeltaNet::Config delta_net{.grouped = prefix == "qwen3next."};
  for (int i = 0; i < layers; ++i) {
    if (recurrent[i]) {
      decoder.add<PreNormLayer<GatedDeltaNet>>(loader, delta_net, kQwen35FeedForward);
    } else {
      decoder.add<PreNormLayer<SelfAttention>>(loader, attention, kQwen35FeedForward);
    }
  }
  const EmbeddingAndHead lm(loader, decoder.shape().hidden_size);
  return make_target(std::move(decoder), lm);
}

}  // namespace draftline
