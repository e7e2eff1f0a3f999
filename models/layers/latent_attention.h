// DeepSeek-V4's attention sublayer. ops/latent.h says what it computes.
#pragma once

#include "models/layers/layer.h"
#include "ops/latent.h"

namespace draftline {

class LatentAttention {
 public:
  // Reads the layer's `attention.*` keys and tensors, and declares its caches. A drafter's layer
  // compresses nothing, and is causal only if the file says so.
  LatentAttention(const BlockLoader& block, bool drafting);

  OutputProjection operator()(const ForwardPass& pass, const Activations& in) const;
  void cache_context(const ForwardPass& pass, const Activations& context) const;

 private:
  void load_compressors(const BlockLoader& block, int ratio, int rank);
  void load_output(const BlockLoader& block);
  LatentLayer placed(const ModelShape& shape) const;

  LatentLayer layer_;
  int first_aux_cache_;
  LatentQueries queries_;

  int groups_;
  const Weight* output_down_ = nullptr;
  Linear output_up_;
  Activations* attended_;  // [rows][heads * size]
  Activations* grouped_;   // [rows][groups * their rank]
};

}  // namespace draftline
