// Reads one row of a repacked matrix back as floats, as an embedding lookup needs.
#pragma once

#include "cuda/common/vec.cuh"
#include "cuda/gemm/formats.cuh"

namespace draftline::cuda {

// Called by a whole block. Calls emit(column, values) with each Vec8 of row `token`, times `scale`.
// A thread dequantizes one group of 32, as the lane that owns it in a matmul would.
template <typename Format, typename Emit>
__device__ __forceinline__ void dequantize_row(const WeightView& table, int width, int token,
                                               float scale, Emit emit) {
  constexpr int kGroupsPerKTile = kTileInputs / kGroup;
  const bool bottom = token % kTileOutputs >= 8;
  scale *= table.scales[token];
  for (int group = threadIdx.x; group < width / kGroup; group += blockDim.x) {
    Format format;
    format.load(table.tile(group / kGroupsPerKTile, token / kTileOutputs),
                token % 8 * 4 + group % kGroupsPerKTile);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Quarter q = format.quarter(quarter);
      Vec8 values;
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float2 pair = __half22float2(as_pair(bottom ? q.bottom[p] : q.top[p]));
        values.v[2 * p] = pair.x, values.v[2 * p + 1] = pair.y;
      }
      emit(group * kGroup + 8 * quarter, values * scale);
    }
  }
}

}  // namespace draftline::cuda
