// Adds up the partial sums of a split-K matmul. Every kernel must add them in order, from zero,
// because a matmul of many rows does so itself and hands over a single split.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/common/vec.cuh"

namespace draftline::cuda {

// One output. The loads of all splits are in flight together.
template <int MaxSplits = SplitKSums::kMaxSplits>
__device__ __forceinline__ float sum_splits(const SplitKSums& sums, int row, int column) {
  float parts[MaxSplits];
#pragma unroll
  for (int split = 0; split < MaxSplits; ++split) {
    parts[split] = split < sums.splits ? *sums.at(split, row, column) : 0;
  }
  float sum = 0;
#pragma unroll
  for (const float part : parts) sum += part;
  return sum;
}

// N adjacent outputs, over `count` splits from `first`. Four splits' loads are in flight together.
template <int N>
__device__ __forceinline__ Vec<N> sum_splits_vec(const SplitKSums& sums, int row, int column,
                                                 int first, int count) {
  Vec<N> sum{};
#pragma unroll 1
  for (int done = 0; done < count; done += 4) {
    Vec<N> parts[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (done + i < count) parts[i] = Vec<N>::load(sums.at(first + done + i, row, column));
    }
#pragma unroll
    for (const Vec<N>& part : parts) sum.add(1, part);
  }
  return sum;
}

template <int N>
__device__ __forceinline__ Vec<N> sum_splits_vec(const SplitKSums& sums, int row, int column) {
  return sum_splits_vec<N>(sums, row, column, 0, sums.splits);
}

}  // namespace draftline::cuda
