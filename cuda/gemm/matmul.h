// Weight repacking, embedding lookup and matmuls. ops/backend.h says what the ops compute.
#pragma once

#include <initializer_list>

#include "cuda/common/layout.h"
#include "cuda/runtime/stream.h"

namespace draftline::cuda {

// With a prefetcher the tiles go to host memory, from where matmuls stream them through it.
std::unique_ptr<Weight> repack(Stream& stream, const Tensor& matrix,
                               Prefetcher* prefetcher = nullptr);
void embed(Stream& stream, const Weight& table, const int32_t* tokens, int rows, float scale,
           float* x);

// Leaves the linears' outputs side by side in the stream's workspace, in at most
// SplitKSums::kMaxSplits splits. Linears without a weight are skipped.
SplitKSums matmul_split_k(Stream& stream, const Activations& in, int rows,
                          std::initializer_list<Linear> linears);
// The caller chooses the splits' length, and there may be any number of them.
SplitKSums matmul_split_k(Stream& stream, const Activations& in, int rows,
                          std::initializer_list<Linear> linears, int k_tiles_per_split);

void matmul_gated(Stream& stream, const Activations& in, int rows, const Linear& gate,
                  const Linear& up, const GluActivation& activation, Activations& out);
void matmul_logits(Stream& stream, const Activations& in, int rows, const Weight& head, float scale,
                   float softcap, float* logits);

}  // namespace draftline::cuda
