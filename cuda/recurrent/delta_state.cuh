// The recurrence of a Gated DeltaNet, on one head's state matrix in a team's registers.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/recurrent/delta_stage.cuh"

namespace draftline::cuda::delta {

// A thread's part of the matrix: four value columns by an eighth of the keys. Lane 8i + g of a warp
// has the warp's ith four columns, and keys 32j + 4g to 32j + 4g + 3 for each j.
//
// The eight lanes that share columns hold them in different orders: a lane's cth is column
// c ^ (g / 2). So all of them can send and keep the same registers when they add up their sums, and
// each is left with that of its first column.
template <int Size>
class StateMatrix {
 public:
  __device__ __forceinline__ void load(float* stored, bool zero) {
#pragma unroll
    for (int i = 0; i < kColumns * kVectors; ++i)
      m_[i / kColumns][i % kColumns] = zero ? float4{} : at(stored, i);
  }

  __device__ __forceinline__ void store(float* stored) const {
#pragma unroll
    for (int i = 0; i < kColumns * kVectors; ++i) at(stored, i) = m_[i / kColumns][i % kColumns];
  }

  // `outputs` is that of `stage`, or of the same stage in another block. A row's query and the next
  // row's key multiply the same matrix, so each hides the latency of the other's shuffles.
  __device__ __forceinline__ void advance(const Run& run, Stage<Size>& stage,
                                          float (*outputs)[Size]) {
    const int column = member<Size>() / 2;
    Vector key(stage.rows[0] + stage.kK);
    float recalled = times(key);
#pragma unroll 1
    for (int r = 0; r < run.count; ++r) {
      const RowScalars s = stage.scalars[r];
      const float value = stage.rows[r][stage.kV + column];
      update(key, s.decay, fmaf(-s.decay * s.k_scale, recalled, value) * (s.beta * s.k_scale));
      key = Vector(stage.rows[min(r + 1, run.count - 1)] + stage.kK);
      recalled = times(key);
      const float output = times(Vector(stage.rows[r] + stage.kQ)) * s.q_scale;
      if (threadIdx.x % 2 == 0) outputs[r][column] = output;
    }
  }

 private:
  static constexpr int kColumns = 4, kVectors = Size / 32;

  // A thread's part of a key or a query.
  struct Vector {
    float4 fours[kVectors];

    __device__ __forceinline__ explicit Vector(float* whole) {
#pragma unroll
      for (int j = 0; j < kVectors; ++j)
        fours[j] = as<float4>(whole + 32 * j + threadIdx.x % 8 * 4);
    }
  };

  // M = decay * M + key delta^T, given the delta of this thread's first column.
  __device__ __forceinline__ void update(const Vector& key, float decay, float first_delta) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const float delta = c == 0 ? first_delta : shuffle_xor(first_delta, 2 * c);
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        const float4 k = key.fours[j];
        float4& m = m_[j][c];
        m = {fmaf(k.x, delta, m.x * decay), fmaf(k.y, delta, m.y * decay),
             fmaf(k.z, delta, m.z * decay), fmaf(k.w, delta, m.w * decay)};
      }
    }
  }

  // M^T x, for this thread's first column.
  __device__ __forceinline__ float times(const Vector& x) const {
    float sums[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kColumns * kVectors; ++i) {
      const float4 m = m_[i / kColumns][i % kColumns], four = x.fours[i / kColumns];
      float& sum = sums[i % kColumns];
      sum = fmaf(m.w, four.w, fmaf(m.z, four.z, fmaf(m.y, four.y, fmaf(m.x, four.x, sum))));
    }
    sums[0] += shuffle_xor(sums[2], 4), sums[1] += shuffle_xor(sums[3], 4);
    sums[0] += shuffle_xor(sums[1], 2);
    return sums[0] + shuffle_xor(sums[0], 1);
  }

  // In memory it is [j][column][thread] float4s.
  __device__ __forceinline__ static float4& at(float* stored, int i) {
    return as<float4>(stored + 4 * (i * 2 * Size + member<Size>()));
  }

  float4 m_[kVectors][kColumns];
};

}  // namespace draftline::cuda::delta
