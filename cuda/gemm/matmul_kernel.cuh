// The matmul kernel, for every tensor type and row count.
//
// Weights are the MMA's 16-wide operand and rows its 8-wide one, so one row costs as much as eight.
// A consumer warp owns one or two tiles of outputs and walks along K, a K tile at a time. Producer
// warps bring the block's weights and rows through a pipeline in shared memory. Under PDL the first
// weights are requested before the previous kernel has ended.
//
// Batch invariance: an output is one chain of MMAs in input order, and split-K cuts that chain at
// places that depend on the matrix's shape alone. What the row count chooses (tiles per warp,
// warps, blocks, stages, wgmma) only moves whole chains between warps.
#pragma once

#include "cuda/gemm/glu.cuh"
#include "cuda/gemm/main_loop.cuh"
#include "cuda/gemm/weight_stream.cuh"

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
    int first_tile;    // among the tiles of all the matrices, end to end; 0 if gated
  };

  ActivationsView in;
  int rows;
  int k_tiles;
  int k_tiles_per_split;
  int k_tiles_per_block;  // one split; or with wgmma, perhaps all, which the block then adds up

  SplitKSums out;
  ActivationsView gated;  // if set, it gets glu(matrix 0, matrix 1), and `out` gets nothing
  Glu glu;

  // A block has `jobs` times `job_tiles` tiles, of each matrix if gated. The first `larger_blocks`
  // have one job more.
  int jobs, job_tiles, larger_blocks;
  int tile_bytes;  // the most of any matrix, which is what each tile gets of a stage
  int stages;
  int stage_bytes;      // a stage holds the block's rows, then its tiles of each matrix
  bool hopper;          // whether to use TMA and PDL
  bool reread;          // see Weight::reread
  int cached_blocks;    // how many blocks' weights should stay in L2
  int producers;        // warps
  int window;           // see WeightStream
  int codebook_offset;  // of a SharedCodebook; 0 if there is none

  // Last, and read only up to matrix_count: each cache line of arguments delays a block's start.
  int matrix_count;
  Matrix matrices[kMaxMatrices];
};

// Whether a block can take several splits, and add them up.
template <typename Shape>
constexpr bool kAddsSplits = std::is_same_v<Shape, WgmmaShape<16>>;

// What precedes the stages in shared memory.
template <typename Shape>
struct alignas(Shape::kAlignment) MatmulHeader {
  std::byte barriers[kBarrierBytes];
  float in_scales[Shape::kRows], out_scales[Shape::kRows];  // see row_scale.cuh
};

template <typename Shape>
constexpr int kHeaderBytes = sizeof(MatmulHeader<Shape>);

// A block's tiles, numbered as in Matrix::first_tile. The first weights cannot be requested until
// this is known, so the host has done the division.
struct BlockTiles {
  int begin, count;

  __device__ __forceinline__ explicit BlockTiles(const MatmulArguments& a)
      : begin((a.jobs * blockIdx.y + min(blockIdx.y, a.larger_blocks)) * a.job_tiles),
        count((a.jobs + (blockIdx.y < a.larger_blocks)) * a.job_tiles) {}
};

// A block's tiles of one matrix. They are adjacent, in global memory and in a stage.
struct TileRange {
  int first_tile;  // in the matrix
  int tiles;
  int place;  // the number of the block's tiles before them

  __device__ __forceinline__ TileRange(const MatmulArguments& a, const BlockTiles& block,
                                       int which) {
    const MatmulArguments::Matrix& matrix = a.matrices[which];
    const int begin = block.begin - matrix.first_tile;
    first_tile = max(begin, 0);
    tiles = max(min(begin + block.count, matrix.weight.tile_count) - first_tile, 0);
    place = a.gated.values ? which * block.count : first_tile - begin;
  }
};

// A kernel that starts on an SM slows those that run there. So a matmul lets the next ones start
// only once the small kernels before it have ended.
__device__ __forceinline__ void wait_then_launch_dependents() {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
}

// Loaded by a warp. A lane has the bound of the block's row 32i + lane in of[i].
template <typename Shape>
struct RowBounds {
  float of[ceil_div(Shape::kRows, kWarp)];

  __device__ __forceinline__ explicit RowBounds(const MatmulArguments& a) {
#pragma unroll
    for (int i = 0; i < Shape::kRows; i += kWarp) {
      of[i / kWarp] = a.in.bounds[blockIdx.x * Shape::kRows + i + threadIdx.x % kWarp];
    }
  }
};

// Called by one producer warp.
template <typename Shape>
__device__ __forceinline__ void publish_row_scales(const MatmulArguments& a,
                                                   const RowBounds<Shape>& bounds,
                                                   MatmulHeader<Shape>& header,
                                                   const Pipeline& pipeline) {
#pragma unroll
  for (int i = 0; i < Shape::kRows; i += kWarp) {
    const int own = i + threadIdx.x % kWarp, row = blockIdx.x * Shape::kRows + own;
    if (own >= Shape::kRows) break;
    header.in_scales[own] = load_scale(bounds.of[i / kWarp]);
    if (!a.gated.values) continue;
    const float out_bound = a.glu.bound(bounds.of[i / kWarp]);
    header.out_scales[own] = store_scale(out_bound);
    if (blockIdx.y == 0 && row < a.rows) a.gated.bounds[row] = out_bound;
  }
  pipeline.publish_epilogue_data();
}

// Lane i copies the block's tiles of matrix i.
template <typename Shape>
__device__ __forceinline__ StageCopy weights_copy(const MatmulArguments& a,
                                                  const BlockTiles& block) {
  const int lane = threadIdx.x % kWarp, which = min(lane, a.matrix_count - 1);
  const WeightView& weight = a.matrices[which].weight;
  const TileRange range(a, block, which);
  return {weight.tile(blockIdx.z * a.k_tiles_per_block, range.first_tile),
          static_cast<uint32_t>(weight.offset(1, 0)),
          kHeaderBytes<Shape> + Shape::kRows * kRowBytes + range.place * a.tile_bytes,
          lane == which ? range.tiles * weight.tile_bytes : 0, blockIdx.y >= a.cached_blocks};
}

template <typename Shape>
__device__ __forceinline__ StageCopy rows_copy(const MatmulArguments& a) {
  const int first_row = blockIdx.x * Shape::kRows;
  const int last_row = min(a.rows - first_row, Shape::kRows) - 1;
  const uint16_t* from = a.in.k_tile(blockIdx.z * a.k_tiles_per_block) + first_row * kTileInputs;
  return {reinterpret_cast<const std::byte*>(from),
          static_cast<uint32_t>(a.in.max_rows) * kRowBytes, kHeaderBytes<Shape>,
          bytes_through(last_row), false};
}

// With TMA, one producer warp copies the weights. It needs no PDL wait.
__device__ __forceinline__ void produce_weights(const MatmulArguments& a, WeightStream weights,
                                                const Pipeline& pipeline, int k_tiles) {
  if (a.codebook_offset > 0 && threadIdx.x % kWarp == 0) {
    const auto& grid = kIq2XxsGrid<SharedCodebook::kCopies>;
    pipeline.copy_table(
        {reinterpret_cast<const std::byte*>(&grid), 0, a.codebook_offset, sizeof grid, false});
  }
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) weights.request(pipeline);
}

// With TMA, another producer warp copies the rows. Lane i serves stage i.
template <typename Shape>
__device__ __forceinline__ void produce_rows(const MatmulArguments& a, const Pipeline& pipeline,
                                             int k_tiles, MatmulHeader<Shape>& header) {
  const int lane = threadIdx.x % kWarp;
  StageCopy own = rows_copy<Shape>(a);
  own.from = computed_now(own.from + lane * own.stride), own.bytes = computed_now(own.bytes);
  wait_then_launch_dependents();
  if (lane < a.stages && lane < k_tiles) pipeline.copy_rows(lane, a.stage_bytes, own);
  __syncwarp();
  publish_row_scales(a, RowBounds<Shape>(a), header, pipeline);
  PipelineState at{0, 1};
#pragma unroll 1
  for (int k_tile = a.stages; k_tile < k_tiles; ++k_tile, at.advance(a.stages)) {
    pipeline.wait_empty(at);
    if (lane == at.stage) {
      own.from += a.stages * own.stride;
      pipeline.copy_rows(lane, a.stage_bytes, own);
    }
    __syncwarp();
  }
}

// Without TMA, all producer warps share the copies of both.
template <typename Shape>
__device__ __forceinline__ void produce_both(const MatmulArguments& a, WeightStream weights,
                                             const Pipeline& pipeline, int k_tiles,
                                             MatmulHeader<Shape>& header, bool publishes) {
  StageCopy rows = rows_copy<Shape>(a);
  const RowBounds<Shape> bounds(a);
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile, rows.from += rows.stride) {
    pipeline.copy_rows(weights.request(pipeline), a.stage_bytes, rows);
  }
  if (publishes) publish_row_scales(a, bounds, header, pipeline);
  Pipeline::finish();
}

// The grid is [row block][block of tiles][split].
template <typename Shape>
__device__ __forceinline__ void matmul_block(const MatmulArguments& a) {
  extern __shared__ __align__(1024) std::byte shared[];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int k_tiles = min(a.k_tiles_per_block, a.k_tiles - blockIdx.z * a.k_tiles_per_block);
  const BlockTiles block(a);
  const bool gated = a.gated.values;
  const int warps = (gated ? 2 * block.count : block.count) / Shape::kTiles;
  const int producer = warp - (blockDim.x / kWarp - a.producers);
  const Pipeline pipeline(shared, a.hopper, producer, a.producers);
  auto& header = *reinterpret_cast<MatmulHeader<Shape>*>(shared);
  if (producer >= 0) {
    WeightStream weights(a.stages, a.stage_bytes, a.window);
    weights.start(weights_copy<Shape>(a, block));
    Pipeline::wait_for_init();
    if (!pipeline.uses_tma())
      return produce_both(a, weights, pipeline, k_tiles, header, producer == 0);
    if (producer == 0) return produce_weights(a, weights, pipeline, k_tiles);
    return produce_rows(a, pipeline, k_tiles, header);
  }
  pipeline.init(warp, warps, a.stages);
  if (warp >= warps) return;

  // The consumer warps take the block's tiles in order, matrix by matrix.
  const int place = warp * Shape::kTiles;
  int which = gated && place >= block.count;
#pragma unroll 1
  while (!gated && which + 1 < a.matrix_count &&
         block.begin + place >= a.matrices[which + 1].first_tile)
    ++which;
  const MatmulArguments::Matrix& matrix = a.matrices[which];
  const WeightView& weight = matrix.weight;
  const TileRange range(a, block, which);
  const int index = place - range.place, tile = range.first_tile + index;
  const int offset =
      Shape::kRows * kRowBytes + range.place * a.tile_bytes + index * weight.tile_bytes;

  // The epilogue's constants are loaded now, to keep their latency off the critical path.
  float scales[2 * Shape::kTiles], biases[2 * Shape::kTiles];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    const int output = tile * kTileOutputs + lane / 4 + 8 * i;
    scales[i] = weight.scales[output];
    biases[i] = matrix.bias && blockIdx.z == 0 && output < weight.outputs ? matrix.bias[output] : 0;
  }
  // So is the address of the lane's first result. A gated matmul's up warp starts 8 outputs later.
  const bool is_up = gated && which == 1;
  const int first_output = tile * kTileOutputs + 8 * is_up + lane / 4;
  const int first_row = blockIdx.x * Shape::kRows + row_of(0);
  void* const first =
      computed_now(gated ? static_cast<void*>(a.gated.at(first_row, first_output))
                         : a.out.at(blockIdx.z, first_row, matrix.first_column + first_output));
  const int outputs_left = computed_now(weight.outputs - first_output),
            rows_left = a.rows - first_row;

  wait_then_launch_dependents();

  typename Shape::Accumulator sums;
  const auto result = [&](int i, int j) -> float& { return sum_at<Shape>(sums, i, j); };
  MainLoop loop{pipeline, a.stages, a.stage_bytes,    kHeaderBytes<Shape>,
                offset,   k_tiles,  a.codebook_offset};
  const auto multiply = [&](int begin, int end) {
#pragma unroll
    for (int i = 0; i < 4 * Shape::kTiles * Shape::kRowTiles; ++i) {
      result(i / (2 * Shape::kRowTiles), i % (2 * Shape::kRowTiles)) = 0;
    }
    loop.multiply<Shape>(weight.type, end - begin, sums);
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
  if constexpr (kAddsSplits<Shape>) {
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

  // Outputs and rows that are padding are not stored.
  if (!gated) {
#pragma unroll
    for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
      const int row = j / 2 * 8 + j % 2;
#pragma unroll
      for (int i = 0; i < 2 * Shape::kTiles; ++i) {
        if (row < rows_left && 8 * i < outputs_left)
          static_cast<float*>(first)[row * a.out.columns + 8 * i] = result(i, j);
      }
    }
    return;
  }
  auto& exchange =
      reinterpret_cast<GluExchange<Shape>*>(shared + kHeaderBytes<Shape>)[index / Shape::kTiles];
  exchange.trade(warps, is_up, result);
#pragma unroll
  for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) {
      const uint16_t value =
          exchange.output(a.glu, is_up, result, m, j, header.out_scales[row_of(j)]);
      store_if(j / 2 * 8 + j % 2 < rows_left && m * kTileOutputs < outputs_left,
               static_cast<uint16_t*>(first) + j % 2 * ActivationsView::to_odd_row(first_output) +
                   j / 2 * ActivationsView::kRowTile + m * ActivationsView::kHalf,
               value);
    }
  }
}

// The warps for which an SM must have registers. With 8 rows, a DeltaNet's block fits beside any.
template <typename Shape>
constexpr int kResidentWarps = Shape::kBlocksPerSm == 1 ? kMaxLoneWarps
                               : Shape::kRows == 8      ? 32
                                                        : 2 * kMaxSharingWarps;

template <typename Shape>
__global__ void __launch_bounds__(kResidentWarps<Shape>* kWarp, 1)
    matmul_kernel(const __grid_constant__ MatmulArguments a) {
  if constexpr (!Shape::kWgmma || kHasWgmma) matmul_block<Shape>(a);
}

}  // namespace draftline::cuda
