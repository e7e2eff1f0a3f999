#pragma once

#include "cuda/common/layout.h"
#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

// Four adjacent floats, from a column that is a multiple of 4.
struct Quad {
  float v[4];

  __device__ __forceinline__ static Quad load(const float* at) {
    const float4 values = *reinterpret_cast<const float4*>(at);
    return {{values.x, values.y, values.z, values.w}};
  }

  // The sum of `count` splits of a product, from `first`. Four loads are in flight together.
  __device__ __forceinline__ static Quad total(const Partials& partials, int row, int column,
                                               int first, int count) {
    Quad sum{};
#pragma unroll 1
    for (int done = 0; done < count; done += 4) {
      Quad more[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (done + i < count) more[i] = load(partials.at(first + done + i, row, column));
      }
#pragma unroll
      for (const Quad& each : more) sum.add(1, each);
    }
    return sum;
  }
  __device__ __forceinline__ static Quad total(const Partials& partials, int row, int column) {
    return total(partials, row, column, 0, partials.splits);
  }

  __device__ __forceinline__ void add(float factor, const Quad& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = fmaf(factor, other.v[i], v[i]);
  }
  __device__ __forceinline__ Quad scaled(float scale, const Quad& weight) const {
    return {{v[0] * scale * weight.v[0], v[1] * scale * weight.v[1], v[2] * scale * weight.v[2],
             v[3] * scale * weight.v[3]}};
  }
  __device__ __forceinline__ float squares() const {
    return fmaf(v[0], v[0], v[1] * v[1]) + fmaf(v[2], v[2], v[3] * v[3]);
  }

  __device__ __forceinline__ void store(float* at) const {
    *reinterpret_cast<float4*>(at) = {v[0], v[1], v[2], v[3]};
  }
  // As finite halves.
  __device__ __forceinline__ void store(uint16_t* at) const {
    *reinterpret_cast<uint2*>(at) = {as_word({finite_half(v[0]), finite_half(v[1])}),
                                     as_word({finite_half(v[2]), finite_half(v[3])})};
  }
};

}  // namespace draftline::cuda
