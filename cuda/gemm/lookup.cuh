#pragma once

#include "cuda/gemm/formats.cuh"

namespace draftline::cuda {

// Called by a whole block. Calls emit(column, low, high) with each eight values of a table's row,
// times `scale`. A thread unpacks a group, standing in for the lane that owns it in a product.
template <typename Format, typename Emit>
__device__ __forceinline__ void look_up(const MatrixView& table, int width, int token, float scale,
                                        Emit emit) {
  constexpr int kGroupsPerSlice = kTileInputs / kGroup;
  const bool bottom = token % kTileOutputs >= 8;
  scale *= table.scales[token];
  for (int group = threadIdx.x; group < width / kGroup; group += blockDim.x) {
    Format format;
    format.load(table.tile(group / kGroupsPerSlice, token / kTileOutputs),
                token % 8 * 4 + group % kGroupsPerSlice);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Quarter q = format.quarter(quarter);
      const auto four = [&](int p) {
        const float2 a = __half22float2(as_pair(bottom ? q.bottom[p] : q.top[p]));
        const float2 b = __half22float2(as_pair(bottom ? q.bottom[p + 1] : q.top[p + 1]));
        return float4{a.x * scale, a.y * scale, b.x * scale, b.y * scale};
      };
      emit(group * kGroup + 8 * quarter, four(0), four(2));
    }
  }
}

}  // namespace draftline::cuda
