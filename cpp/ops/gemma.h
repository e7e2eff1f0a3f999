// The optional ops that only Gemma's layers use: sandwich norms and per-layer embeddings (PLE).
#pragma once

#include "ops/backend.h"

namespace draftline {

// How a sublayer's output y joins the residual stream x in a model that has an RMSNorm on both
// sides of each sublayer:  x = scale * (x + norm(y))
struct SandwichNorm {
  RmsNorm norm;
  float scale = 1;
  // [rows][hidden_size], the output of a sublayer that ran beside this one (Gemma 4's MoE). If it
  // is set, y is first replaced by own_norm(y) + parallel_norm(parallel).
  const float* parallel = nullptr;
  RmsNorm own_norm, parallel_norm;
};

// One layer's embedding of each token: norm(projected) + embedded. Both pointers are to the layer's
// first column in a [rows][stride] matrix that holds every layer's.
struct PerLayerEmbedding {
  const float* projected;
  RmsNorm norm;
  const float* embedded;
  int stride;
};

class GemmaOps {
 public:
  virtual ~GemmaOps() = default;

  // linear(in) joins x through the sandwich norm, then out = norm(x)
  virtual void project_sandwich(const Activations& in, const Linear& linear, int rows,
                                const SandwichNorm& sandwich, float* x, const RmsNorm& norm,
                                Activations& out) = 0;

  // out = gelu(scale * gate(in)) * input
  virtual void gate_per_layer_embedding(const Activations& in, const Weight& gate, float scale,
                                        const PerLayerEmbedding& input, int rows,
                                        Activations& out) = 0;
};

}  // namespace draftline
