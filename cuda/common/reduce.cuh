// Warp and block reductions, in an order that depends on the thread count alone.
#pragma once

#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
  __device__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

template <typename T>
__device__ __forceinline__ T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

__device__ __forceinline__ float2 shuffle_xor(float2 value, int distance) {
  return {shuffle_xor(value.x, distance), shuffle_xor(value.y, distance)};
}

// A butterfly over each run of `Lanes` lanes. Every lane gets its run's result.
template <int Lanes = kWarp, typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

// Every thread gets the block's result. Zero must be neutral for `combine`. `slots` is shared
// memory with an entry per warp, and may be used again only after another __syncthreads().
template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, T* slots, Combine combine) {
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_reduce(value, combine);
  if (lane == 0) slots[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarp ? slots[lane] : T{}, combine);
}

// The sum of `value` over this lane and those before it.
template <typename T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarp >= distance) value += earlier;
  }
  return value;
}

// The sum of `value` over the threads before this one. `slots` is as for block_reduce().
template <typename T>
__device__ __forceinline__ T block_exclusive_sum(T value, T* slots) {
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const T through = warp_inclusive_sum(value);
  if (lane == kWarp - 1) slots[warp] = through;
  __syncthreads();
  return through - value + warp_reduce(lane < warp ? slots[lane] : T{}, Sum{});
}

}  // namespace draftline::cuda
