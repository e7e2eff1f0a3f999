// A consumer warp's walk along K, through the stages of a pipeline.
#pragma once

#include <climits>

#include "cuda/common/pipeline.cuh"
#include "cuda/gemm/wgmma_tile.cuh"

namespace draftline::cuda {

struct MainLoop {
  static constexpr int kEndless = INT_MAX;

  const Pipeline& pipeline;
  int stages;
  int stage_bytes;
  int rows_offset;      // from the start of shared memory to the rows in stage 0
  int tiles_offset;     // from a stage's rows to this warp's tiles
  int k_tiles_left;     // for the whole block, or kEndless
  int codebook_offset;  // of a SharedCodebook; 0 if there is none
  PipelineState at;

  // Adds the products of the next `k_tiles` stages to `sums`.
  template <typename Shape>
  __device__ __forceinline__ void multiply(DType type, int k_tiles,
                                           typename Shape::Accumulator& sums) {
    // computed_now() makes the compiler keep a lane's addresses in registers, instead of working
    // them out for every K tile. With many rows, the accumulators need those registers.
    const unsigned lane =
        Shape::kRows <= 32 ? computed_now(threadIdx.x % kWarp) : threadIdx.x % kWarp;
    if (type == DType::IQ2_XXS && codebook_offset > 0) {
      const auto* copies = reinterpret_cast<const uint2*>(pipeline.data(codebook_offset));
      const SharedCodebook codebook{
          computed_now(shared_address(copies + lane % SharedCodebook::kCopies))};
      return multiply_as<Shape>(Iq2XxsFormat<SharedCodebook>{codebook}, k_tiles, lane, sums);
    }
    with_format(type, [&](auto tag) {
      multiply_as<Shape>(typename decltype(tag)::type{}, k_tiles, lane, sums);
    });
  }

  template <typename Shape, typename Format>
  __device__ __forceinline__ void multiply_as(Format format, int k_tiles, unsigned lane,
                                              typename Shape::Accumulator& sums) {
    const int end = k_tiles_left - k_tiles;
    bool full = false;
#pragma unroll 1
    do {
      if (!full) pipeline.wait_full(at);
      const int stage = at.stage;
      const std::byte* rows = pipeline.data(rows_offset + stage * stage_bytes);
      at.advance(stages);
      multiply_k_tile<Shape>(format, rows, rows + tiles_offset, lane, sums);
      full = pipeline.is_full(at);  // its latency overlaps that of the last MMAs
      if (k_tiles_left-- > stages) pipeline.release(stage);
    } while (k_tiles_left > end);
  }
};

}  // namespace draftline::cuda
