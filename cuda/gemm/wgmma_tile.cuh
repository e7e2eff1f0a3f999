// One warp's part of a matmul of many rows with wgmma. The MMAs and their order are those of
// mma_tile.cuh, so the bits are too.
#pragma once

#include "cuda/common/wgmma.cuh"
#include "cuda/gemm/mma_tile.cuh"

namespace draftline::cuda {

template <int RowTiles>
struct WgmmaShape : MmaShape<1, RowTiles> {
  static constexpr bool kWgmma = true;
  static constexpr int kMinStages = 2;
  static constexpr int kBlocksPerSm = 1;
};

// wgmma reads 8 rows of a K tile as 16 core matrices, each with 8 values of every row.
inline constexpr int kCoreMatrixBytes = 8 * sizeof(uint4), kRowTileBytes = 8 * kRowBytes;

// Called by a warp. Rearranges 8 rows of one K tile into core matrices. An MMA must get the same k
// as in mma_tile.cuh, so each core matrix takes one word from each of the four lanes' runs.
__device__ __forceinline__ void to_core_matrices(const uint16_t* from, uint16_t* to) {
  const int row = threadIdx.x % 8, quarter = threadIdx.x % kWarp / 8;
  const auto* runs = reinterpret_cast<const uint4*>(from) + 16 * row + (4 * quarter ^ row % 2 * 4);
  const uint4 a = runs[0], b = runs[1], c = runs[2], d = runs[3];
  uint4* matrices = reinterpret_cast<uint4*>(to) + 32 * quarter + row;
  matrices[0] = {a.x, b.x, c.x, d.x};
  matrices[8] = {a.y, b.y, c.y, d.y};
  matrices[16] = {a.z, b.z, c.z, d.z};
  matrices[24] = {a.w, b.w, c.w, d.w};
}

// Multiplies one K tile. Each quarter is dequantized while the previous quarter's MMAs run.
template <typename Shape, typename Format>
  requires Shape::kWgmma
__device__ __forceinline__ void multiply_k_tile(Format format, const std::byte* rows,
                                                const std::byte* tile,
                                                typename Shape::Accumulator& sums) {
  const uint64_t descriptor =
      wgmma_descriptor(shared_address(rows), kCoreMatrixBytes, kRowTileBytes, false);
  format.load(tile, threadIdx.x % kWarp);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Quarter w = format.quarter(quarter);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      wgmma_mma_async(sums[0], w.fragment(i),
                      descriptor + (4 * quarter + 2 * i) * kCoreMatrixBytes / 16);
    }
    wgmma_commit_group();
  }
  wgmma_wait(sums[0]);
}

}  // namespace draftline::cuda
