// One warp's part of a matmul with mma.sync: weight tiles times rows, both in shared memory.
#pragma once

#include "cuda/gemm/formats.cuh"

namespace draftline::cuda {

inline constexpr int kRowBytes = kTileInputs * sizeof(half);  // of one row in one K tile
inline constexpr int kRowTileBytes = ActivationsView::kRowTile * sizeof(half);

// The bytes from the start of a K tile to a row's chunk: see ActivationsView.
DRAFTLINE_SHARED constexpr int chunk_bytes(int row, int chunk) {
  return ActivationsView::chunk_offset(row, chunk) * sizeof(half);
}

// The bytes from the start of a K tile to the end of a row. They include half of each later row in
// its tile of 8.
DRAFTLINE_SHARED constexpr int bytes_through(int row) {
  const int last_chunk = 8 + (row % 8 ^ 7);  // the one that the swizzle puts at the row's end
  return chunk_bytes(row, last_chunk) + 16;
}

// The part of the output that a warp accumulates in registers.
template <int Tiles, int RowTiles>
struct MmaShape {
  static constexpr int kTiles = Tiles;        // of 16 outputs
  static constexpr int kRowTiles = RowTiles;  // of 8 rows
  static constexpr int kRows = 8 * RowTiles;
  static constexpr bool kWgmma = false;   // see wgmma_tile.cuh
  static constexpr int kAlignment = 128;  // of the rows in a stage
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
                                                const std::byte* tiles, unsigned lane,
                                                typename Shape::Accumulator& sums) {
  Format formats[Shape::kTiles];
#pragma unroll
  for (int m = 0; m < Shape::kTiles; ++m)
    format.load(tiles + m * Format::kBytes, lane), formats[m] = format;
  // An MMA takes two chunks of 8 rows. One ldmatrix serves two MMAs: those of two row tiles, or if
  // there is only one, two steps along K.
  constexpr int kRowTiles = Shape::kRowTiles;
  const int own = kRowTiles > 1 ? chunk_bytes(lane / 16 * 8 + lane % 8, lane / 8 % 2)
                                : chunk_bytes(lane % 8, lane / 8);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    Quarter w[Shape::kTiles];
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) w[m] = formats[m].quarter(quarter);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; i += 2) {
      const int chunk = 4 * quarter + i / kRowTiles * 2;
      const uint4 x = ldmatrix_x4(shared_address(rows) + (own ^ chunk_bytes(0, chunk % 8)) +
                                  chunk_bytes(i % kRowTiles * 8, chunk / 8 * 8));
#pragma unroll
      for (int m = 0; m < Shape::kTiles; ++m) {
        mma_m16n8k16(sums[m][i % kRowTiles], w[m].fragment(i / kRowTiles), x.x, x.y);
        mma_m16n8k16(sums[m][(i + 1) % kRowTiles], w[m].fragment((i + 1) / kRowTiles), x.z, x.w);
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
