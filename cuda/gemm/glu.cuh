// The epilogue of a gated matmul (SwiGLU or GeGLU), in which separate warps compute gate and up.
#pragma once

#include "cuda/common/row_scale.cuh"
#include "cuda/gemm/mma_tile.cuh"
#include "ops/gating.h"

namespace draftline::cuda {

struct Glu {
  GluActivation activation;
  float gate_norm, up_norm;  // max_row_norm() of the two matrices
  bool biased;

  __device__ __forceinline__ float operator()(float gate, float up) const {
    const float limit = activation.limit;
    if (!isfinite(gate) || !isfinite(up)) return NAN;  // the clamps would hide them
    gate = fminf(gate, limit);
    const float z = gate * fmaf(activation.cubic * gate, gate, activation.slope);
    return __fdividef(gate, 1 + __expf(-z)) * (fmaxf(fminf(up, limit), -limit) + activation.offset);
  }

  // A bound on the outputs of a row whose input has this L2 norm. No block sees the whole output
  // row, so this stands in for its norm. It is loose by about the hidden size, which fp16's range
  // has room for, and which also covers any ordinary bias.
  __device__ __forceinline__ float bound(float input_norm) const {
    const float bound = fminf(gate_norm * input_norm, activation.limit) *
                        (fminf(up_norm * input_norm, activation.limit) + fabsf(activation.offset));
    return biased ? fmaxf(bound, kMinUnscaledBound) : bound;
  }
};

// Shared memory through which an up warp hands its results to the gate warp of the same outputs.
template <typename Shape>
using UpResults = float[2 * Shape::kTiles][2 * Shape::kRowTiles][kWarp];

// Called by all consumer warps once they have read their last stage, so `ups` may overlay the
// stages.
template <typename Shape, typename Result>
__device__ __forceinline__ void exchange_up_results(int warps, bool is_up, UpResults<Shape>& ups,
                                                    Result result) {
  bar_sync<1>(warps);
  if (is_up) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
        ups[i][j][threadIdx.x % kWarp] = result(i, j);
      }
    }
  }
  bar_sync<1>(warps);
}

}  // namespace draftline::cuda
