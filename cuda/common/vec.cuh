// Runs of 4 or 8 adjacent floats in registers, which move in 16-byte loads and stores.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

// Addresses must be aligned to the whole run.
template <int N>
struct Vec {
  float v[N];

  __device__ __forceinline__ static Vec load(const float* at) {
    Vec x;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(at + i);
      x.v[i] = four.x, x.v[i + 1] = four.y, x.v[i + 2] = four.z, x.v[i + 3] = four.w;
    }
    return x;
  }

  __device__ __forceinline__ void store(float* at) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      *reinterpret_cast<float4*>(at + i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    }
  }

  // Stores the values as fp16, side by side.
  __device__ __forceinline__ void store(uint16_t* at) const
    requires(N == 4)
  {
    *reinterpret_cast<uint2*>(at) = {pack_fp16(v[0], v[1]), pack_fp16(v[2], v[3])};
  }

  // Stores the values as fp16 activations, from the column that is at `offset`.
  __device__ __forceinline__ void store(const ActivationsView& out, int offset) const {
#pragma unroll
    for (int i = 0; i < N; i += 2) out.pair_of_run(offset, i / 2) = pack_fp16(v[i], v[i + 1]);
  }
  __device__ __forceinline__ void store(const ActivationsView& out, int row, int column) const {
    store(out, out.offset(row, column));
  }

  __device__ __forceinline__ Vec operator*(float scale) const {
    Vec y;
#pragma unroll
    for (int i = 0; i < N; ++i) y.v[i] = v[i] * scale;
    return y;
  }

  __device__ __forceinline__ Vec operator*(const Vec& other) const {
    Vec y;
#pragma unroll
    for (int i = 0; i < N; ++i) y.v[i] = v[i] * other.v[i];
    return y;
  }

  // this += factor * x
  __device__ __forceinline__ void add(float factor, const Vec& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = fmaf(factor, x.v[i], v[i]);
  }

  // this += x * y
  __device__ __forceinline__ void add(const Vec& x, const Vec& y) {
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = fmaf(x.v[i], y.v[i], v[i]);
  }
};

using Vec4 = Vec<4>;
using Vec8 = Vec<8>;

__device__ __forceinline__ float sum_of_squares(const Vec4& x) {
  return fmaf(x.v[0], x.v[0], x.v[1] * x.v[1]) + fmaf(x.v[2], x.v[2], x.v[3] * x.v[3]);
}

__device__ __forceinline__ float sum_of_squares(const Vec8& x, float sum) {
#pragma unroll
  for (const float value : x.v) sum = fmaf(value, value, sum);
  return sum;
}

}  // namespace draftline::cuda
