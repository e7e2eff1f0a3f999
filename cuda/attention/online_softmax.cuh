// The inner loop of FlashAttention: a warp's 16 queries against one stage of keys after another.
#pragma once

#include "cuda/common/reduce.cuh"
#include "ops/batch.h"

namespace draftline::cuda {

// A warp has registers for 16 queries by 128 dimensions. A wider head is cut into parts, with a
// warp for each, and its pages into stages of fewer keys.
template <int D>
struct Tiling {
  static constexpr int kPartSize = D < 128 ? D : 128;
  static constexpr int kParts = D / kPartSize;
  static constexpr int kKeys = kPageSize / kParts;  // in a stage
  static constexpr int kStageBytes = 2 * kKeys * D * sizeof(half);
  static constexpr int kWarps = kParts <= 2 ? 4 : 8;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kQueries = 16 * kWarps / kParts;  // of a block
};

// A stage holds a row for each key, then one for each value. This is the offset of a row's 16-byte
// chunk, swizzled so that the eight rows of an ldmatrix fall in different banks.
template <int D>
__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * D * 2 + 16 * (chunk ^ (D == 32 ? row / 2 % 4 : row % 8));
}

// A lane serves queries g and g + 8, which are h = 0 and 1 below. A key that a query cannot see
// multiplies its sums by exactly 1 and adds exactly 0, so queries do not affect one another.
template <int D, int PartSize = Tiling<D>::kPartSize>
struct OnlineSoftmax {
  static constexpr int kPartSize = PartSize;
  static constexpr int kKeys = Tiling<D>::kKeys;
  using Scores = float[kKeys / 8][4];

  int first_chunk;  // of the warp's part of the head, in a row of the stage
  uint4 q[kPartSize / 16];
  int first_key[2], last_key[2];  // the positions that each query sees
  float row_max[2];
  float row_sum[2];  // over this lane's keys
  float output[kPartSize / 8][4];

  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int h = 0; h < 2; ++h) row_max[h] = -INFINITY, row_sum[h] = 0;
#pragma unroll
    for (int i = 0; i < kPartSize / 2; ++i) output[i / 4][i % 4] = 0;
  }

  // scores += Q K^T, over the warp's part of the head
  __device__ __forceinline__ void multiply_keys(uint32_t stage, Scores& scores) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kPartSize / 32; ++k) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const uint4 keys =
            ldmatrix_x4(stage + swizzled<D>(8 * n + lane % 8, first_chunk + 4 * k + lane / 8));
        mma_m16n8k16(scores[n], q[2 * k], keys.x, keys.y);
        mma_m16n8k16(scores[n], q[2 * k + 1], keys.z, keys.w);
      }
    }
  }

  // Called by the whole block. Adds up the scores of a head's parts through shared memory, for
  // which the stage's keys may be overwritten.
  __device__ __forceinline__ static void sum_parts(void* exchange, Scores& scores) {
    constexpr int kParts = Tiling<D>::kParts;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    auto* parts = static_cast<float4(*)[kKeys / 8][kWarp]>(exchange);
    static_assert(Tiling<D>::kWarps * sizeof *parts <= Tiling<D>::kStageBytes / 2);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      parts[warp][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }
    __syncthreads();
    const auto* own = parts + warp / kParts * kParts;
    const auto add = [](float4 a, float4 b) {
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      float4 sum = add(own[0][n][lane], own[1][n][lane]);
      if constexpr (kParts == 4) sum = add(sum, add(own[2][n][lane], own[3][n][lane]));
      scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
    }
  }

  // Masks the scores of the keys from `position` on and turns them into unnormalized
  // probabilities. Updates the row maxima, and rescales the sums to them. `scale` includes log2(e).
  __device__ __forceinline__ void update(Scores& scores, int position, float scale) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] *= scale;
    const int last = position + kKeys - 1;
    // Where there is little to mask and rescale, that costs less than the branches that skip it.
    constexpr bool kSkips = kKeys == kPageSize || kPartSize > Tiling<D>::kPartSize;
    if (!kSkips || position < max(first_key[0], first_key[1]) ||
        last > min(last_key[0], last_key[1])) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int key = position + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, h = i % 4 / 2;
        if (key < first_key[h] || key > last_key[h]) scores[i / 4][i % 4] = -INFINITY;
      }
    }

    float rescale[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float new_max = row_max[h];
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) new_max = fmaxf(new_max, scores[j / 2][2 * h + j % 2]);
      new_max = warp_reduce<4>(new_max, Max{});
      const float base = new_max == -INFINITY ? 0 : new_max;
      rescale[h] = ex2_approx(row_max[h] - base);
      row_max[h] = new_max;
      row_sum[h] *= rescale[h];
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        float& score = scores[j / 2][2 * h + j % 2];
        score = ex2_approx(score - base);
        row_sum[h] += score;
      }
    }
    if (kSkips && __all_sync(kAllLanes, rescale[0] == 1 && rescale[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kPartSize / 2; ++i) output[i / 4][i % 4] *= rescale[i % 4 / 2];
  }

  // The probabilities of keys 16k to 16k + 15, as an MMA's operand A.
  __device__ __forceinline__ static uint4 fragment(const Scores& p, int k) {
    const auto pair = [&](int n, int i) { return pack_fp16(p[n][i], p[n][i + 1]); };
    return {pair(2 * k, 0), pair(2 * k, 2), pair(2 * k + 1, 0), pair(2 * k + 1, 2)};
  }

  // output += P V, with the values' rows from `values` on
  __device__ __forceinline__ void multiply_values(uint32_t values, const Scores& p) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const uint4 a = fragment(p, k);
#pragma unroll
      for (int n = 0; n < kPartSize / 8; n += 2) {
        const uint4 b = ldmatrix_x4_trans(
            values + swizzled<D>(16 * k + lane % 16, first_chunk + n + lane / 16));
        mma_m16n8k16(output[n], a, b.x, b.y);
        mma_m16n8k16(output[n + 1], a, b.z, b.w);
      }
    }
  }

  // Called by the whole warp. If query h is `wanted` and saw any key, writes its log-sum-exp (base
  // 2) and the warp's part of its normalized output. To allow wide stores, each run of 32 values is
  // permuted: pair 4i + t of the head is stored as pair 4t + i.
  __device__ __forceinline__ void store(int h, bool wanted, float* lse, half* partial) const {
    const int t = threadIdx.x % 4;
    const float sum = warp_reduce<4>(row_sum[h], Sum{});
    wanted = wanted && sum != 0;
    if (wanted && t == 0 && first_chunk == 0) *lse = row_max[h] + __log2f(sum);
    const float inverse = rcp_approx(sum);
#pragma unroll
    for (int n = 0; n < kPartSize / 8; n += 4) {
      const auto pair = [&](int i) {
        return pack_fp16(output[n + i][2 * h] * inverse, output[n + i][2 * h + 1] * inverse);
      };
      if (wanted)
        reinterpret_cast<uint4*>(partial)[first_chunk + n + t] = {pair(0), pair(1), pair(2),
                                                                  pair(3)};
    }
  }

  // A lane of a merging warp reads four stored values from `stored`, a multiple of 4. They are the
  // head's pair at this column, and the pair 8 columns on.
  __device__ __forceinline__ static int column_of(int stored) {
    return stored / 32 * 32 + stored / 4 % 2 * 16 + stored % 32 / 8 * 2;
  }
};

// Called by a warp. The sum of four fp16 values from each split, times lane i's weight for split i.
template <int Splits>
__device__ __forceinline__ float4 merge_splits(const uint2 (&partials)[Splits], float own_weight) {
  float4 sum{};
#pragma unroll
  for (int i = 0; i < Splits; ++i) {
    const float weight = __shfl_sync(kAllLanes, own_weight, i);
    const float2 low = __half22float2(as_pair(partials[i].x)),
                 high = __half22float2(as_pair(partials[i].y));
    sum = {fmaf(weight, low.x, sum.x), fmaf(weight, low.y, sum.y), fmaf(weight, high.x, sum.z),
           fmaf(weight, high.y, sum.w)};
  }
  return sum;
}

}  // namespace draftline::cuda
