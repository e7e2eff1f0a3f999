// Llama and the families that differ from it only in a few options. models/registry.cpp has a row
// for each. Any of them may have MoE layers: Mixtral is a `llama`.
#pragma once

#include "models/layers/attention.h"
#include "models/layers/pre_norm_layer.h"

namespace draftline {

using LlamaLayer = PreNormLayer<SelfAttention>;

struct LlamaFamily {
  bool interleaved_rope = false;
  enum class QkNorm { No, Yes, InSomeModels } qk_norm = QkNorm::No;
  bool sliding_window = false;  // whether attention.sliding_window applies
  int window_period = 0;        // see read_windows()
  int nope_interval = 0;        // if set, every layer of this many has no RoPE (NoPE)
  bool sinks = false;
  bool query_temperature = false;
  FeedForwardConfig ffn;
};

std::unique_ptr<Target> load_llama(Loader& loader, const std::string& prefix,
                                   const LlamaFamily& family);

}  // namespace draftline
