// One warp's part of a matmul with wgmma. The MMAs and their order are those of
// mma_tile.cuh, so the bits are too.
#pragma once

#include "cuda/common/wgmma.cuh"
#include "cuda/gemm/mma_tile.cuh"

namespace draftline::cuda {

template <int RowTiles>
struct WgmmaShape : MmaShape<1, RowTiles> {
  static constexpr bool kWgmma = true;
  static constexpr int kAlignment = 1024;  // the swizzle follows the address
  static constexpr int kMinStages = RowTiles <= 4 ? 3 : 2;
  static constexpr int kBlocksPerSm = 1;
};

// Multiplies one K tile. Each quarter is dequantized while the previous quarter's MMAs run.
template <typename Shape, typename Format>
  requires Shape::kWgmma
__device__ __forceinline__ void multiply_k_tile(Format format, const std::byte* rows,
                                                const std::byte* tile, unsigned lane,
                                                typename Shape::Accumulator& sums) {
  format.load(tile, lane);
  const uint64_t descriptor = wgmma_descriptor(shared_address(rows), 16, kRowTileBytes);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Quarter w = format.quarter(quarter);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      wgmma_mma_async(sums[0], w.fragment(i),
                      descriptor + chunk_bytes(0, 4 * quarter + 2 * i) / 16);
    }
    wgmma_commit_group();
  }
  wgmma_wait(sums[0]);
}

}  // namespace draftline::cuda
