// The kernels between the matmuls, which finish a row of the residual stream and make it the next
// matmul's input. ops/backend.h and ops/gemma.h say what the ops compute.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/runtime/stream.h"
#include "ops/gemma.h"

namespace draftline::cuda {

// rms_norm.cu
void rms_norm(Stream& stream, const float* x, const int32_t* select, int rows, const RmsNorm& norm,
              Activations& out);
// x = (accumulate ? x : 0) + the sum of y's splits, then out = norm(x)
void add_rms_norm(Stream& stream, const SplitKSums& y, bool accumulate, float* x,
                  const RmsNorm& norm, Activations& out);
// add_rms_norm() with `accumulate`, which also stores x as an auxiliary hidden state.
void add_rms_norm_aux(Stream& stream, const SplitKSums& y, float* x, const RmsNorm& norm,
                      Activations& out, const AuxHiddenSlot& aux);
void rms_norm_floats(Stream& stream, const float* x, const int32_t* select, int rows, int width,
                     const RmsNorm& norm, float* out);
void store_activations(Stream& stream, const float* x, int rows, int width, float scale,
                       Activations& out, int column);

// gemma.cu. These hold a whole row in registers, which limits its width.
inline constexpr int kMaxSandwichWidth = 6144;
inline constexpr int kMaxPerLayerEmbeddingWidth = 4096;
void add_sandwich_norm(Stream& stream, const SplitKSums& y, const SandwichNorm& sandwich, float* x,
                       const RmsNorm& norm, Activations& out);
void gate_per_layer_embedding(Stream& stream, const SplitKSums& gates, float scale,
                              const PerLayerEmbedding& input, Activations& out);

}  // namespace draftline::cuda
