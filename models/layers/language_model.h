// Makes a Target of a stack of layers, by adding the embedding and the LM head.
#pragma once

#include <memory>

#include "models/layers/decoder.h"

namespace draftline {

// Reads token_embd, output if there is one, and tokenizer.ggml.suppress_tokens.
struct EmbeddingAndHead {
  EmbeddingAndHead(Loader& loader, int width);

  void project(Backend& ops, const Activations& states, int rows, float* logits) const;

  int vocabulary;
  const Weight* embedding;
  const Weight* head;
  Tensor stored_head;
  const Metadata* stored_keys;
  float embedding_scale = 1;
  float softcap = 0;
  const int32_t* suppressed = nullptr;  // tokens that are never produced
  int suppressed_count = 0;
};

std::unique_ptr<Target> make_target(std::unique_ptr<LayerStack> stack, const EmbeddingAndHead& lm);
std::unique_ptr<Target> make_target(Decoder decoder, const EmbeddingAndHead& lm);

}  // namespace draftline
