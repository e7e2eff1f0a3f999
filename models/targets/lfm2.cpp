#include "models/targets/lfm2.h"

#include <utility>

#include "models/layers/attention.h"
#include "models/layers/gated_convolution.h"
#include "models/layers/language_model.h"
#include "models/layers/pre_norm_layer.h"

namespace draftline {

std::unique_ptr<Target> load_lfm2(Loader& loader, const std::string& prefix) {
  constexpr FeedForwardConfig kFeedForward{.moe = {.scoring = Scoring::Sigmoid}};
  loader.alias("output_norm.weight", "token_embd_norm.weight");  // as llama.cpp misnames it
  const int layers = read_block_count(loader.keys(), prefix);
  Decoder decoder(loader, prefix);
  AttentionConfig attention = load_attention_config(decoder.next_block(loader));
  attention.qk_norm = true;
  for (int i = 0; i < layers; ++i) {
    if (decoder.next_block(loader).integer("attention.head_count_kv", 0, kMaxHeads) == 0) {
      decoder.add<PreNormLayer<GatedConvolution>>(loader, GatedConvolution::Config{}, kFeedForward);
    } else {
      decoder.add<PreNormLayer<SelfAttention>>(loader, attention, kFeedForward);
    }
  }
  const EmbeddingAndHead lm(loader, decoder.shape().hidden_size);
  return make_target(std::move(decoder), lm);
}

}  // namespace draftline
