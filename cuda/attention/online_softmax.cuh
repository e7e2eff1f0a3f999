// The inner loop of attention on tensor cores: a tile of queries against stages of keys.
#pragma once

#include "cuda/common/ptx.cuh"
#include "ops/batch.h"

namespace draftline::cuda {

// A warp has registers for 16 queries by 128 dimensions. A wider head is cut into slices, a warp to
// each, and its pages into stages of fewer keys.
template <int D>
struct Tiling {
  static constexpr int kSlice = D < 128 ? D : 128;
  static constexpr int kSlices = D / kSlice;
  static constexpr int kKeys = kPageSize / kSlices;  // in a stage
  static constexpr int kStageBytes = 2 * kKeys * D * sizeof(half);
  static constexpr int kWarps = kSlices <= 2 ? 4 : 8;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kQueries = 16 * kWarps / kSlices;  // of a block
};

// Where the 16-byte chunk of a row (the keys, then as many values) lies in a stage. Chunks are
// permuted so that the eight rows of a matrix fall in different banks.
template <int D>
__device__ __forceinline__ uint32_t staged(int row, int chunk) {
  return row * D * 2 + 16 * (chunk ^ (D == 32 ? row / 2 % 4 : row % 8));
}

// A warp's 16 queries against one stage after another. A lane serves queries g and g + 8.
template <int D>
struct RunningSoftmax {
  static constexpr int kSlice = Tiling<D>::kSlice;
  static constexpr int kKeys = Tiling<D>::kKeys;
  using Scores = float[kKeys / 8][4];

  int first_chunk;  // of the warp's slice, in a row of the stage
  uint4 q[kSlice / 16];
  int first_key[2], last_key[2];
  float peak[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // this lane's share
  float sums[kSlice / 8][4] = {};

  __device__ __forceinline__ void score(uint32_t stage, Scores& scores) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kSlice / 32; ++k) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const uint4 keys =
            load_matrices(stage + staged<D>(8 * n + lane % 8, first_chunk + 4 * k + lane / 8));
        mma(scores[n], q[2 * k], keys.x, keys.y);
        mma(scores[n], q[2 * k + 1], keys.z, keys.w);
      }
    }
  }

  // Called by the whole block. Adds up the slices' scores, by way of the stage's spent keys.
  __device__ __forceinline__ static void join(void* stage, Scores& scores) {
    constexpr int kSlices = Tiling<D>::kSlices;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    auto* parts = static_cast<float4(*)[kKeys / 8][kWarp]>(stage);
    static_assert(Tiling<D>::kWarps * sizeof *parts <= Tiling<D>::kStageBytes / 2);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      parts[warp][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
      scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0;
    }
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float4 part = parts[warp / kSlices * kSlices + slice][n][lane];
        scores[n][0] += part.x, scores[n][1] += part.y;
        scores[n][2] += part.z, scores[n][3] += part.w;
      }
    }
  }

  __device__ __forceinline__ void add(uint32_t stage, Scores& scores, int first_position,
                                      float scale) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int h = 0; h < 2; ++h) weigh(h, scores, first_position + lane % 4 * 2, scale);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const auto pair = [&](int n, int i) {
        return as_word(__floats2half2_rn(scores[n][i], scores[n][i + 1]));
      };
      const uint4 weights = {pair(2 * k, 0), pair(2 * k, 2), pair(2 * k + 1, 0),
                             pair(2 * k + 1, 2)};
#pragma unroll
      for (int n = 0; n < kSlice / 8; n += 2) {
        const uint4 values = load_matrices_transposed(
            stage + staged<D>(kKeys + 16 * k + lane % 16, first_chunk + n + lane / 16));
        mma(sums[n], weights, values.x, values.y);
        mma(sums[n + 1], weights, values.z, values.w);
      }
    }
  }

  // Called by the whole warp. Writes, if they are `wanted` and query h saw any key, log2 of the sum
  // of its weights and the warp's slice of its weighted mean. For wide stores, each run of 32 is in
  // the order that lanes hold it: pair 4i + t of the head is pair 4t + i there.
  __device__ __forceinline__ void store(int h, bool wanted, float* log_sum, half* mean) const {
    const int t = threadIdx.x % 4;
    const float sum = reduce_lanes<4>(total[h], Sum{});
    if (!wanted || sum == 0) return;
    if (t == 0 && first_chunk == 0) *log_sum = peak[h] + __log2f(sum);
    const float inverse = 1 / sum;
#pragma unroll
    for (int n = 0; n < kSlice / 8; n += 4) {
      const auto pair = [&](int i) {
        return saturated_pair(sums[n + i][2 * h] * inverse, sums[n + i][2 * h + 1] * inverse);
      };
      reinterpret_cast<uint4*>(mean)[first_chunk + n + t] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  // Turns query h's scores into weights, and rescales its sums to the new peak.
  __device__ __forceinline__ void weigh(int h, Scores& scores, int position, float scale) {
    float highest = peak[h];
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
      float& score = scores[j / 2][2 * h + j % 2];
      const int key = position + j / 2 * 8 + j % 2;
      score = key >= first_key[h] && key <= last_key[h] ? score * scale : -INFINITY;
      highest = fmaxf(highest, score);
    }
    highest = reduce_lanes<4>(highest, Max{});
    const float base = highest == -INFINITY ? 0 : highest;
    const float fade = fast_exp2(peak[h] - base);
    peak[h] = highest;
    total[h] *= fade;
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
      float& score = scores[j / 2][2 * h + j % 2];
      score = fast_exp2(score - base);
      total[h] += score;
    }
#pragma unroll
    for (int n = 0; n < kSlice / 8; ++n) sums[n][2 * h] *= fade, sums[n][2 * h + 1] *= fade;
  }
};

}  // namespace draftline::cuda
