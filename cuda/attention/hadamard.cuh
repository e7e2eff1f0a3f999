// The Walsh-Hadamard transform of a head that is spread over a warp's registers (KvType::Q8). It
// takes a butterfly for each bit of a column's index, in any order, and is its own inverse.
#pragma once

#include "cuda/common/reduce.cuh"
#include "ops/batch.h"

namespace draftline::cuda {

// Each lane holds N values. Layout::in_lane(stride) is the distance in that array between two
// columns `stride` apart, or 0 if the other is in the lane Layout::across(stride) away.
template <int HeadSize, typename Layout, int N>
__device__ __forceinline__ void hadamard(float (&x)[N]) {
  constexpr int kBlock = hadamard_block(HeadSize);
#pragma unroll
  for (float& value : x) value *= rsqrtf(kBlock);
#pragma unroll
  for (int stride = 1; stride < kBlock; stride *= 2) {
    const int step = Layout::in_lane(stride), distance = Layout::across(stride);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (step == 0) {
        x[i] = fmaf(x[i], threadIdx.x & distance ? -1 : 1, shuffle_xor(x[i], distance));
      } else if ((i & step) == 0 && i + step < N) {
        const float low = x[i], high = x[i + step];
        x[i] = low + high, x[i + step] = low - high;
      }
    }
  }
}

}  // namespace draftline::cuda
