// Gemma 4's per-layer embeddings (PLE): a short vector for each token and layer, which a sublayer
// gates into the residual stream.
#pragma once

#include "models/layers/layer.h"

namespace draftline {

// Makes the vectors of all layers at once, from the tokens and their embeddings.
class PerLayerEmbeddings {
 public:
  PerLayerEmbeddings(const BlockLoader& block, int layers, int size);

  int size() const { return size_; }
  PerLayerEmbedding of(int layer) const;
  // pass.x must still hold the embeddings.
  void prepare(const ForwardPass& pass) const;

 private:
  int size_;
  int stride_;  // layers * size
  const Weight* table_;
  const Weight* projection_;
  RmsNorm norm_;
  Activations* stream_;  // [rows][hidden_size]
  float* projected_;     // [rows][stride]
  float* embedded_;      // [rows][stride]
};

// proj(gelu(inp_gate(x)) * the layer's vector)
class PerLayerGate {
 public:
  PerLayerGate(const BlockLoader& block, const PerLayerEmbeddings& inputs);

  // To be called as the layer begins.
  void prepare(const ForwardPass& pass) const;
  OutputProjection operator()(const ForwardPass& pass) const;

 private:
  PerLayerEmbeddings inputs_;
  int layer_;
  const Weight* gate_;
  Linear projection_;
  Activations* stream_;  // [rows][hidden_size]
  Activations* gated_;   // [rows][size]
};

}  // namespace draftline
