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
    const float limit = activation.limit, clamped = fminf(gate, limit);
    const float z = clamped * fmaf(activation.cubic * clamped, clamped, activation.slope);
    const float activated = clamped * sigmoid_approx(z);
    // The clamps would hide an input that is not finite. This is then NaN, and otherwise zero.
    const float poison = fmaf(gate, 0, up * 0);
    return fmaf(activated, fmaxf(fminf(up, limit), -limit) + activation.offset, poison);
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

// The gate warp and the up warp of the same outputs share the epilogue: the first finishes the
// accumulators (i, j) with an even i, and the second those with an odd one. Each hands the other
// half of its results through this shared memory.
template <typename Shape>
struct GluExchange {
  float halves[2][Shape::kTiles][2 * Shape::kRowTiles][kWarp];

  // Called by all consumer warps once they have read their last stage, which this may overlay.
  template <typename Result>
  __device__ __forceinline__ void trade(int warps, bool is_up, Result result) {
    bar_sync<1>(warps);
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) {
#pragma unroll
      for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
        halves[is_up][m][j][threadIdx.x % kWarp] = is_up ? result(2 * m, j) : result(2 * m + 1, j);
      }
    }
    bar_sync<1>(warps);
  }

  // The fp16 bits of `scale` times the activation at (2m + is_up, j).
  template <typename Result>
  __device__ __forceinline__ uint16_t output(const Glu& glu, bool is_up, Result result, int m,
                                             int j, float scale) const {
    const float other = halves[!is_up][m][j][threadIdx.x % kWarp];
    const float gate = is_up ? other : result(2 * m, j), up = is_up ? result(2 * m + 1, j) : other;
    return __half_as_ushort(__float2half_rn(glu(gate, up) * scale));
  }
};

}  // namespace draftline::cuda
