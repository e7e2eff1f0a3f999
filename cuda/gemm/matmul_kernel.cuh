// The matmul kernel, for every tensor type and row count.
//
// Weights are the MMA's 16-wide operand and rows its 8-wide one, so one row costs as much as eight.
// A consumer warp owns one or two tiles of outputs and walks along K, a K tile at a time. A
// producer warp brings the block's weights and rows through a pipeline in shared memory. Under PDL
// it requests the first weights before the previous kernel has ended.
//
// Batch invariance: an output is one chain of MMAs in input order, and split-K cuts that chain at
// places that depend on the matrix's shape alone. What the row count chooses (tiles per warp,
// warps, blocks, stages, wgmma) only moves whole chains between warps.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/gemm/glu.cuh"
#include "cuda/gemm/wgmma_tile.cuh"

namespace draftline::cuda {

inline constexpr int kMaxMatrices = 4;
inline constexpr int kMaxConsumerWarps = 12;
// The most warps, producers included, of a block that shares its SM and of one that has it alone.
inline constexpr int kMaxSharingWarps = 14, kMaxLoneWarps = 16;

// One launch multiplies the same rows by up to four matrices, of any types.
struct MatmulArguments {
  struct Matrix {
    WeightView weight;
    const float* bias;
    int first_column;  // in `out`
  };

  ActivationsView in;
  int rows;
  int k_tiles;
  int k_tiles_per_split;
  int k_tiles_per_block;  // one split; or with wgmma, perhaps all, which the block then adds up

  SplitKSums out;
  ActivationsView gated;  // if set, it gets glu(matrix 0, matrix 1), and `out` gets nothing
  Glu glu;

  int jobs;       // the units in which tiles are shared out between blocks
  int job_tiles;  // if gated, of each matrix
  int stages;
  int stage_bytes;    // a stage holds the block's rows, then its tiles of each matrix
  bool hopper;        // whether to use TMA and PDL
  bool reread;        // see Weight::reread
  int cached_blocks;  // how many blocks' weights should stay in L2
  int pace;           // clocks between the stages that are requested before the PDL wait
  int producers;      // warps

  // Last, and read only up to matrix_count: each cache line of arguments delays a block's start.
  int matrix_count;
  Matrix matrices[kMaxMatrices];
};

// What precedes the stages in shared memory.
template <typename Shape>
struct alignas(128) MatmulHeader {
  std::byte barriers[kBarrierBytes];
  float in_scales[Shape::kRows], out_scales[Shape::kRows];  // see row_scale.cuh
};

template <typename Shape>
constexpr int kHeaderBytes = sizeof(MatmulHeader<Shape>);

// A block's tiles of one matrix. They are adjacent, in global memory and in a stage.
struct TileRange {
  int first_tile;
  int tiles;
  int offset;  // in a stage
  int bytes;
};

template <typename Shape>
__device__ __forceinline__ void find_tile_ranges(const MatmulArguments& a,
                                                 TileRange (&ranges)[kMaxMatrices]) {
  int begin = a.jobs * blockIdx.y / gridDim.y * a.job_tiles;
  int end = a.jobs * (blockIdx.y + 1) / gridDim.y * a.job_tiles;
  int offset = Shape::kRows * kRowBytes;
#pragma unroll
  for (int i = 0; i < kMaxMatrices; ++i) {
    if (i == a.matrix_count) break;
    const WeightView& weight = a.matrices[i].weight;
    const int first = min(max(begin, 0), weight.tile_count);
    const int tiles = min(max(end, 0), weight.tile_count) - first;
    ranges[i] = {first, tiles, offset, tiles * weight.tile_bytes};
    offset += ranges[i].bytes;
    if (!a.gated.values) begin -= weight.tile_count, end -= weight.tile_count;
  }
}

// Called by the producer warp, with the bound of row 32i + lane in bounds[i].
template <typename Shape>
__device__ __forceinline__ void publish_row_scales(const MatmulArguments& a, const float* bounds,
                                                   MatmulHeader<Shape>& header,
                                                   const Pipeline& pipeline) {
#pragma unroll
  for (int i = 0; i < Shape::kRows; i += kWarp) {
    const int own = i + threadIdx.x % kWarp, row = blockIdx.x * Shape::kRows + own;
    if (own >= Shape::kRows) break;
    header.in_scales[own] = load_scale(bounds[i / kWarp]);
    if (!a.gated.values) continue;
    const float out_bound = a.glu.bound(bounds[i / kWarp]);
    header.out_scales[own] = store_scale(out_bound);
    if (blockIdx.y == 0 && row < a.rows) a.gated.bounds[row] = out_bound;
  }
  pipeline.publish_epilogue_data();
}

template <typename Shape>
__device__ __forceinline__ void produce(const MatmulArguments& a,
                                        const TileRange (&ranges)[kMaxMatrices],
                                        const Pipeline& pipeline, int k_tiles,
                                        MatmulHeader<Shape>& header, int warps) {
  // One lane copies each matrix, and one the rows. A K tile of 4-bit weights leaves only a few
  // hundred clocks, so the loops do nothing but copy.
  const int lane = threadIdx.x % kWarp;
  const int first_k_tile = blockIdx.z * a.k_tiles_per_block, first_row = blockIdx.x * Shape::kRows;
  const bool copies_rows = lane == kMaxMatrices;
  const int rows = round_up(min(a.rows - first_row, Shape::kRows), Shape::kWgmma ? 8 : 1);
  StageCopy own{reinterpret_cast<const std::byte*>(a.in.k_tile(first_k_tile, first_row)),
                static_cast<uint32_t>(a.in.max_rows) * kRowBytes, kHeaderBytes<Shape>,
                copies_rows ? rows * kRowBytes : 0, false};
#pragma unroll
  for (int i = 0; i < kMaxMatrices; ++i) {
    if (i == a.matrix_count) break;
    const WeightView& weight = a.matrices[i].weight;
    if (lane != i) continue;
    own = {weight.tile(first_k_tile, ranges[i].first_tile),
           static_cast<uint32_t>(weight.offset(1, 0)), kHeaderBytes<Shape> + ranges[i].offset,
           ranges[i].bytes, blockIdx.y >= a.cached_blocks};
  }
  const int bytes = __reduce_add_sync(kAllLanes, own.bytes);

  const int early = a.hopper ? min(a.stages, k_tiles) : 0;
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) {
    pipeline.expect_tx(stage, bytes);
    pipeline.copy(stage, a.stage_bytes, own, !copies_rows);
    spin_for(a.pace);
  }
  griddepcontrol_wait();
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) pipeline.copy(stage, a.stage_bytes, own, copies_rows);
  float bounds[ceil_div(Shape::kRows, kWarp)];
#pragma unroll
  for (int i = 0; i < Shape::kRows; i += kWarp)
    bounds[i / kWarp] = a.in.bounds[first_row + i + lane];
  if constexpr (Shape::kWgmma) publish_row_scales(a, bounds, header, pipeline);

  PipelineState at{0, early > 0};
#pragma unroll 1
  for (int k_tile = early; k_tile < k_tiles; ++k_tile, at.advance(a.stages)) {
    if (k_tile >= a.stages) pipeline.wait_empty(at);
    pipeline.expect_tx(at.stage, bytes);
    pipeline.copy(at.stage, a.stage_bytes, own, true);
    pipeline.commit(at.stage);
  }
  // With few rows the loop is short of time, and the scales are not needed before its end.
  if (!Shape::kWgmma && threadIdx.x / kWarp == warps)
    publish_row_scales(a, bounds, header, pipeline);
  Pipeline::finish();
}

// Stores value(i, j) for the outputs and rows that are not padding. address(row, output + 8i) plus
// 8 * pitch must be the address for row + 8.
template <typename Shape, typename Address, typename Value>
__device__ __forceinline__ void store_tile(const MatmulArguments& a, int outputs, int tile,
                                           int pitch, Address address, Value value) {
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    const int output = tile * kTileOutputs + 8 * i + threadIdx.x % kWarp / 4;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int row = blockIdx.x * Shape::kRows + row_of(odd);
      const int rows_left = output < outputs ? a.rows - row : 0;
      auto* first = address(row, output);
#pragma unroll
      for (int n = 0; n < Shape::kRowTiles; ++n) {
        const auto result = value(i, 2 * n + odd);
        if (8 * n < rows_left) first[8 * n * pitch] = result;
      }
    }
  }
}

// The grid is [row block][block of tiles][split].
template <typename Shape>
__device__ __forceinline__ void matmul_block(const MatmulArguments& a) {
  extern __shared__ __align__(128) std::byte shared[];
  griddepcontrol_launch_dependents();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int k_tiles = min(a.k_tiles_per_block, a.k_tiles - blockIdx.z * a.k_tiles_per_block);
  TileRange ranges[kMaxMatrices] = {};
  find_tile_ranges<Shape>(a, ranges);
  const int warps =
      (ranges[0].tiles + ranges[1].tiles + ranges[2].tiles + ranges[3].tiles) / Shape::kTiles;
  const Pipeline pipeline(shared, a.hopper, warp - warps, a.producers);
  pipeline.init(a.stages, warps);
  auto& header = *reinterpret_cast<MatmulHeader<Shape>*>(shared);
  if (warp >= warps && warp < warps + a.producers)
    produce<Shape>(a, ranges, pipeline, k_tiles, header, warps);
  if (warp >= warps) return;

  // The consumer warps take the block's tiles in order, matrix by matrix.
  int index = warp * Shape::kTiles, which = 0;
  TileRange range = ranges[0];
#pragma unroll
  for (int i = 1; i < kMaxMatrices; ++i) {
    if (index >= range.tiles) index -= range.tiles, range = ranges[i], which = i;
  }
  const MatmulArguments::Matrix& matrix = a.matrices[which];
  const WeightView& weight = matrix.weight;
  const int tile = range.first_tile + index;
  const int offset = range.offset + index * weight.tile_bytes;

  // The epilogue's constants are loaded now, to keep their latency off the critical path.
  float scales[2 * Shape::kTiles], biases[2 * Shape::kTiles];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    const int output = tile * kTileOutputs + lane / 4 + 8 * i;
    scales[i] = weight.scales[output];
    biases[i] = matrix.bias && blockIdx.z == 0 && output < weight.outputs ? matrix.bias[output] : 0;
  }
  griddepcontrol_wait();

  typename Shape::Accumulator sums;
  const auto result = [&](int i, int j) -> float& { return sum_at<Shape>(sums, i, j); };
  PipelineState at;
  const auto multiply = [&](int begin, int end) {
#pragma unroll
    for (int i = 0; i < 4 * Shape::kTiles * Shape::kRowTiles; ++i) {
      result(i / (2 * Shape::kRowTiles), i % (2 * Shape::kRowTiles)) = 0;
    }
    with_format(weight.type, [&](auto tag) {
#pragma unroll 1
      for (int k_tile = begin; k_tile < end; ++k_tile, at.advance(a.stages)) {
        const std::byte* stage = pipeline.data(kHeaderBytes<Shape> + at.stage * a.stage_bytes);
        pipeline.wait_full(at);
        multiply_k_tile<Shape, typename decltype(tag)::type>(stage, stage + offset, sums);
        if (k_tile + a.stages < k_tiles) pipeline.release(at.stage);
      }
    });
    pipeline.wait_epilogue_data();
#pragma unroll
    for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
      const float row_scale = header.in_scales[row_of(j)];
#pragma unroll
      for (int i = 0; i < 2 * Shape::kTiles; ++i) {
        result(i, j) = fmaf(result(i, j) * row_scale, scales[i], begin == 0 ? biases[i] : 0);
      }
    }
  };
  if constexpr (Shape::kWgmma) {
    // The registers have no room for a second accumulator, so the total lies after the stages.
    auto* totals =
        reinterpret_cast<float4*>(shared + kHeaderBytes<Shape> + a.stages * a.stage_bytes) +
        warp * Shape::kRowTiles * kWarp + lane;
#pragma unroll 1
    for (int begin = 0, end = 0; end < k_tiles; begin = end) {
      end = min(begin + a.k_tiles_per_split, k_tiles);
      multiply(begin, end);
#pragma unroll
      for (int n = 0; n < Shape::kRowTiles; ++n) {
        float (&own)[4] = sums[0][n];
        if (begin > 0) {
          const float4 total = totals[n * kWarp];
          own[0] += total.x, own[1] += total.y, own[2] += total.z, own[3] += total.w;
        }
        if (end < k_tiles) totals[n * kWarp] = {own[0], own[1], own[2], own[3]};
      }
    }
  } else {
    multiply(0, k_tiles);
  }

  if (!a.gated.values) {
    const auto address = [&](int row, int output) {
      return a.out.at(blockIdx.z, row, matrix.first_column + output);
    };
    store_tile<Shape>(a, weight.outputs, tile, a.out.columns, address, result);
    return;
  }

  auto& ups =
      reinterpret_cast<UpResults<Shape>*>(shared + kHeaderBytes<Shape>)[index / Shape::kTiles];
  exchange_up_results<Shape>(warps, which == 1, ups, result);
  if (which == 1) return;
  const auto address = [&](int row, int output) { return a.gated.at(row, output); };
  store_tile<Shape>(a, weight.outputs, tile, kTileInputs, address, [&](int i, int j) {
    return __half_as_ushort(
        __float2half_rn(a.glu(result(i, j), ups[i][j][lane]) * header.out_scales[row_of(j)]));
  });
}

// The warps for which an SM must have registers.
template <typename Shape>
constexpr int kResidentWarps = Shape::kBlocksPerSm == 1 ? kMaxLoneWarps : 2 * kMaxSharingWarps;

template <typename Shape>
__global__ void __launch_bounds__(kResidentWarps<Shape>* kWarp, 1)
    matmul_kernel(const __grid_constant__ MatmulArguments a) {
  if constexpr (!Shape::kWgmma || kHasWgmma) matmul_block<Shape>(a);
}

}  // namespace draftline::cuda
