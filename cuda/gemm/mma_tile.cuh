// One warp's part of a matmul with mma.sync: weight tiles times rows, both in shared memory.
#pragma once

#include "cuda/gemm/formats.cuh"

namespace draftline::cuda {

inline constexpr int kRowBytes = kTileInputs * sizeof(half);  // of one row in one K tile

// The part of the output that a warp accumulates in registers.
template <int Tiles, int RowTiles>
struct MmaShape {
  static constexpr int kTiles = Tiles;        // of 16 outputs
  static constexpr int kRowTiles = RowTiles;  // of 8 rows
  static constexpr int kRows = 8 * RowTiles;
  static constexpr bool kWgmma = false;  // see wgmma_tile.cuh
  static constexpr int kMinStages = Tiles == 1 ? 3 : 2;
  // Short kernels keep to half an SM's registers, so that under PDL the next can start beside them.
  static constexpr int kBlocksPerSm = Tiles == 1 ? 2 : 1;
  using Accumulator = float[Tiles][RowTiles][4];
};

// Multiplies one K tile. Rows past the last one are never copied to shared memory; the bytes in
// their place reach only sums that are not stored.
template <typename Shape, typename Format>
  requires(!Shape::kWgmma)
__device__ __forceinline__ void multiply_k_tile(Format format, const std::byte* rows,
                                                const std::byte* tiles,
                                                typename Shape::Accumulator& sums) {
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  Format formats[Shape::kTiles];
#pragma unroll
  for (int m = 0; m < Shape::kTiles; ++m)
    format.load(tiles + m * Format::kBytes, lane), formats[m] = format;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    Quarter w[Shape::kTiles];
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) w[m] = formats[m].quarter(quarter);
#pragma unroll
    for (int n = 0; n < Shape::kRowTiles; ++n) {
      const auto x = element<uint4>(rows, (8 * n + g) * kRowBytes, (4 * quarter + t) ^ (g % 2 * 4));
#pragma unroll
      for (int m = 0; m < Shape::kTiles; ++m) {
        mma_m16n8k16(sums[m][n], w[m].fragment(0), x.x, x.y);
        mma_m16n8k16(sums[m][n], w[m].fragment(1), x.z, x.w);
      }
    }
  }
}

// A lane's accumulator (i, j) is for output 8i + g and row row_of(j), from the warp's first ones.
template <typename Shape>
__device__ __forceinline__ float& sum_at(typename Shape::Accumulator& sums, int i, int j) {
  return sums[i / 2][j / 2][i % 2 * 2 + j % 2];
}

__device__ __forceinline__ int row_of(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

}  // namespace draftline::cuda
