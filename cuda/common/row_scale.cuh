// The power-of-two scale that keeps a row of activations inside fp16's range.
//
// The kernel that writes a row also writes a bound on its magnitude: the row's L2 norm where one
// block sees the whole row, and otherwise a bound that follows from the weights. It multiplies the
// row by store_scale(bound), and a matmul multiplies its sums by load_scale(bound). Both are exact
// and depend on that row alone, so batch invariance holds.
#pragma once

#include "core/half.h"

namespace draftline::cuda {

// The bound to write for a row that is stored as it is.
inline constexpr float kUnscaled = 0;

// Ordinary rows have bounds in this range, and keep a scale of 1.
inline constexpr float kMinUnscaledBound = 0x1p2F, kMaxUnscaledBound = 0x1p15F;

// NaN if the bound is not finite, which makes every output of the row NaN. It is written
// without branches, and `bound * 0` is what carries the NaN.
__device__ __forceinline__ float load_scale(float bound) {
  // Below 2^-60 the squares in an L2 norm underflow, so that it is no longer a bound.
  const float power = float_of(bits_of(fmaxf(bound, 0x1p-60F)) & 0x7f800000);
  const float scale = fmaf(power, 2 / kMaxUnscaledBound, bound * 0);
  return (bound == kUnscaled) | ((bound >= kMinUnscaledBound) & (bound <= kMaxUnscaledBound))
             ? 1
             : scale;
}

// 1 / load_scale(bound), by negating the exponent.
__device__ __forceinline__ float store_scale(float bound) {
  return float_of(0x7f000000 - bits_of(load_scale(bound)));
}

}  // namespace draftline::cuda
