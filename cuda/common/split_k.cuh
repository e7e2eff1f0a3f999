#pragma once

#include "cuda/common/layout.h"

namespace draftline::cuda {

// One output of a split product. The loads of all splits are in flight together.
template <int MostSplits = Partials::kMaxSplits>
__device__ __forceinline__ float total(const Partials& partials, int row, int column) {
  float parts[MostSplits];
#pragma unroll
  for (int split = 0; split < MostSplits; ++split) {
    parts[split] = split < partials.splits ? *partials.at(split, row, column) : 0;
  }
  float sum = 0;
#pragma unroll
  for (const float part : parts) sum += part;
  return sum;
}

}  // namespace draftline::cuda
