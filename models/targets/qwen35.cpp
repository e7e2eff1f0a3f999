#include "models/targets/qwen35.h"

#include <utility>

#include "models/layers/attention.h"
#include "models/layers/delta_net.h"
#include "models/layers/feed_forward.h"
#include "models/layers/language_model.h"

namespace draftline {
namespace {

template <typename Mixer>
class HybridLayer final : public Layer {
 public:
  template <typename... Config>
  explicit HybridLayer(const BlockLoader& block, const Config&... config)
      : mixer_(block, config...),
        ffn_norm_(block.norm("post_attention_norm")),
        ffn_(block, ffn_norm_, {.shared = MoeConfig::Shared::Gated}) {}

  void run(const ForwardPass& pass, const RmsNorm& next) const override {
    pass.add(mixer_(pass, pass.normed), ffn_norm_);
    ffn_.add(pass, next);
  }

 private:
  Mixer mixer_;
  RmsNorm ffn_norm_;
  FeedForward ffn_;
};

// The last blocks of a file may be for multi-token prediction, which is no part of the target.
int count_layers(Loader& loader, const std::string& prefix) {
  const Metadata& keys = loader.keys();
  const int blocks = read_block_count(keys, prefix);
  const int layers = blocks - keys.integer(prefix + "nextn_predict_layers", 0, blocks - 1, 0);
  if (layers < blocks && !loader.has("blk.0.attn_norm.weight")) {
    keys.refuse(Fault::Unsupported, "it holds a multi-token prediction block without its model");
  }
  for (int i = layers; i < blocks; ++i) loader.skip(concat("blk.", i, "."));
  return layers;
}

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

std::unique_ptr<Target> load_qwen35(Loader& loader, const std::string& prefix) {
  const Metadata& keys = loader.keys();
  if (loader.has("blk.0.ssm_dt")) {
    keys.refuse(Fault::Unsupported,
                "Ollama's export of this architecture (blk.0.ssm_dt without .bias) may order its "
                "value heads otherwise, and is not supported; use a file made for llama.cpp");
  }
  const int layers = count_layers(loader, prefix);
  const std::vector<bool> recurrent = recurrent_layers(keys, prefix);
  Decoder decoder(loader, prefix);
  // rope.dimension_sections is M-RoPE's, for images. For text it is plain RoPE.
  AttentionConfig config = load_attention_config(decoder.next_block(loader));
  config.qk_norm = config.gated = true;
  for (int i = 0; i < layers; ++i) {
    if (recurrent[i]) {
      decoder.add<HybridLayer<GatedDeltaNet>>(loader);
    } else {
      decoder.add<HybridLayer<SelfAttention>>(loader, config);
    }
  }
  const EmbeddingAndHead lm(loader, decoder.shape().hidden_size);
  return make_target(std::move(decoder), lm);
}

}  // namespace draftline
