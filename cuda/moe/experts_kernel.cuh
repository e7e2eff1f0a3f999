// The grouped matmul of a MoE layer: one launch for gate and up, and one for down.
//
// An expert's rows are cut into groups, of as many rows as a warp has accumulators for. A block
// multiplies one group by some of that expert's tiles. The grid allows for the most groups that the
// batch could make; each block finds its group (groups.cuh), or exits. Blocks are
// small, so that while one starts or ends, others on its SM keep the memory busy. The shared
// expert's blocks come first in the same grid.
//
// Batch invariance: an output is one chain of MMAs without split-K, wherever its row lands.
#pragma once

#include "cuda/gemm/glu.cuh"
#include "cuda/gemm/main_loop.cuh"
#include "cuda/gemm/weight_stream.cuh"
#include "cuda/moe/groups.cuh"

namespace draftline::cuda {

// A block's consumer warps, and an SM's blocks.
template <typename Shape>
constexpr int kMaxExpertWarps = Shape::kTiles == 1 ? 8 : 6;
template <typename Shape>
constexpr int kExpertBlocksPerSm = Shape::kTiles == 1 ? 4 : 2;

// One matrix for each expert, stacked along the outputs.
struct StackedMatrix {
  WeightView weight;
  const float* bias;  // may be null
  int first_tile;
  int tile_stride;  // from one expert to the next
};

// The routed experts or the shared one, in one launch.
struct ExpertSet {
  StackedMatrix matrices[2];  // gate and up; or down, and an empty one
  const int32_t* slots;       // if set, the matrices' tiles are in an expert cache: see SlotCache
  Glu glu;                    // also for down, whose input it scaled
  int inputs;
  int jobs;    // of a group: one per warp, or if gated, one per pair of warps
  int blocks;  // that share a group's jobs
  int stages;
  int window;       // see WeightStream
  int stage_bytes;  // a stage holds the group's rows, then the block's tiles of each matrix
};

// Activations for each top-k slot.
struct SlotActivations {
  ActivationsView first;
  uint32_t stride;  // in values; 0 if all slots have the same rows
};

struct ExpertsArguments {
  ExpertSet sets[2];  // shared, routed
  int shared_blocks;
  Routes routes;
  const float* input_bounds;  // of the MoE layer's input, from which both launches get row scales
  SlotActivations in;
  SlotActivations gated;  // if set, it gets glu(matrix 0, matrix 1)
  SplitKSums out;         // otherwise this gets matrix 0 times the routing weight, a split per slot
  bool hopper;
  // Whether the consumers request the rows of the first trip around the stages, while the producer
  // requests the weights. Consumers that have to wait for those rows had better get ready instead.
  bool consumers_gather;
};

// What precedes the stages in shared memory. The producer warp fills the last two arrays for the
// epilogue.
struct alignas(128) ExpertHeader {
  std::byte barriers[kBarrierBytes];
  GroupRows found;
  float in_scales[kWarp];
  float out_factors[kWarp];  // the row's scale if gated, and otherwise its routing weight
};

inline constexpr int kExpertHeaderBytes = sizeof(ExpertHeader);

// What a block multiplies.
struct ExpertWork {
  RowGroup group;
  int rows;
  int first_tile;  // within the expert
  int tiles;       // of each matrix
  int k_tiles;

  __device__ __forceinline__ int first_output_in(const StackedMatrix& matrix) const {
    return (matrix.first_tile + group.expert * matrix.tile_stride + first_tile) * kTileOutputs;
  }
};

// Brings the group's rows into any stage. Half a warp gathers a row, a chunk to a lane. A row's
// swizzle in the batch differs from that in its group (see ActivationsView).
template <int Rows>
class RowGatherer {
 public:
  __device__ __forceinline__ RowGatherer(const SlotActivations& in, const ExpertSet& set,
                                         const ExpertHeader& header, int rows)
      : in_(in), set_(set) {
    // The chunk is chosen so that its places in the stage are a constant distance apart.
    const int chunk = threadIdx.x % 16, odd = threadIdx.x % kWarp / 16;
#pragma unroll
    for (int i = 0; i < Rows / 2; ++i) {
      const Assignment each = header.found.assignments[2 * i + odd];
      sources_[i] =
          each.slot() * in.stride + ActivationsView::chunk_offset(each.row(), chunk ^ 2 * i % 8);
    }
    rows_left_ = rows - odd;
    offset_ = kExpertHeaderBytes + chunk_bytes(odd, chunk);
  }

  __device__ __forceinline__ void request(const Pipeline& pipeline, int k_tile, int stage) const {
    const uint16_t* rows = in_.first.k_tile(k_tile);
    // The experts' hidden activations have no padding. Each group of 32 has four bytes of a chunk.
    const int bytes = 4 * min(set_.inputs - k_tile * kTileInputs, kTileInputs) / kGroup;
#pragma unroll
    for (int i = 0; i < Rows / 2; ++i) {
      if (2 * i < rows_left_)
        pipeline.gather(offset_ + stage * set_.stage_bytes + chunk_bytes(2 * i, 2 * i % 8),
                        rows + sources_[i], bytes);
    }
    pipeline.commit_rows(stage);
  }

 private:
  const SlotActivations& in_;
  const ExpertSet& set_;
  uint32_t sources_[Rows / 2];
  int rows_left_, offset_;
};

// The block's tiles of expert 0, as far as that is known before the routes are. Lanes 0 and 1 copy
// one matrix each.
struct ExpertTiles {
  StageCopy copy;
  int expert_bytes;  // from one expert's tiles to the next one's

  __device__ __forceinline__ ExpertTiles(const ExpertSet& set, int first_tile, int tiles,
                                         int group_rows) {
    const int lane = threadIdx.x % kWarp, which = lane % 2;
    const StackedMatrix& matrix = set.matrices[which];
    copy = {computed_now(matrix.weight.tile(0, matrix.first_tile + first_tile)),
            computed_now(static_cast<uint32_t>(matrix.weight.offset(1, 0))),
            computed_now(kExpertHeaderBytes + group_rows * kRowBytes +
                         which * tiles * set.matrices[0].weight.tile_bytes),
            computed_now(lane < 2 ? tiles * matrix.weight.tile_bytes : 0)};
    expert_bytes = computed_now(matrix.tile_stride * matrix.weight.tile_bytes);
  }
};

template <typename Shape>
__device__ __forceinline__ void produce(const ExpertsArguments& a, const ExpertSet& set,
                                        const ExpertWork& work, ExpertTiles tiles,
                                        const Pipeline& pipeline, ExpertHeader& header) {
  const int lane = threadIdx.x % kWarp;
  const int place = set.slots ? __ldcg(set.slots + work.group.expert) - 1 : work.group.expert;
  tiles.copy.from += static_cast<size_t>(place) * tiles.expert_bytes;
  tiles.copy.evict_first = work.group.total <= Shape::kRows;
  WeightStream weights(tiles.copy, set.stages, set.stage_bytes, set.window);
#pragma unroll 1
  for (int k_tile = 0; k_tile < set.stages; ++k_tile) weights.request(pipeline, k_tile);

  const RowGatherer<Shape::kRows> rows(a.in, set, header, work.rows);
  const Assignment own = header.found.assignments[min(lane, work.rows - 1)];
  const bool gated = a.gated.first.values;
  griddepcontrol_wait();
#pragma unroll 1
  for (int k_tile = 0; !a.consumers_gather && k_tile < set.stages; ++k_tile)
    rows.request(pipeline, k_tile, k_tile);
  const float input_bound = __ldcg(a.input_bounds + own.row());
  const float routing_weight = gated ? 0 : __ldcg(a.routes.weight(own));
#pragma unroll 1
  for (int k_tile = set.stages; k_tile < work.k_tiles; ++k_tile)
    rows.request(pipeline, k_tile, weights.request(pipeline, k_tile));

  const float hidden_bound = set.glu.bound(input_bound);
  header.in_scales[lane] = load_scale(gated ? input_bound : hidden_bound);
  header.out_factors[lane] = gated ? store_scale(hidden_bound) : routing_weight;
  pipeline.publish_epilogue_data();
  Pipeline::finish();
}

template <typename Shape>
__global__ void __launch_bounds__((kMaxExpertWarps<Shape> + 1) * kWarp, kExpertBlocksPerSm<Shape>)
    experts_kernel(const __grid_constant__ ExpertsArguments a) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool gated = a.gated.first.values, routed = blockIdx.x >= a.shared_blocks;
  const ExpertSet& set = a.sets[routed];
  const int block = blockIdx.x - (routed ? a.shared_blocks : 0);
  const int group_index = computed_now(block / set.blocks);
  const int first_job = computed_now(set.jobs * (block % set.blocks) / set.blocks);
  const int jobs = set.jobs * (block % set.blocks + 1) / set.blocks - first_job;
  const int warps = gated ? 2 * jobs : jobs;
  auto& header = *reinterpret_cast<ExpertHeader*>(shared);
  const Pipeline pipeline(shared, a.hopper);
  const ExpertTiles tiles(set, first_job * Shape::kTiles, jobs * Shape::kTiles, Shape::kRows);
  pipeline.init(warp, warps, set.stages, true);

  // The gated launch holds the next one back until the routes are known. So the down launch may
  // read them, and fill its pipeline with weights, before its own PDL wait.
  if (gated && routed) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (warp == 0 && !routed) {
    find_shared_group<Shape::kRows>(a.routes, group_index, header.found);
  } else if (warp == 0 && a.routes.listed) {
    find_listed_group<Shape::kRows>(a.routes, group_index, header.found);
  } else if (warp == 0) {
    find_group<Shape::kRows>(a.routes, group_index, header.found);
  }
  __syncthreads();

  const RowGroup group = header.found.group;
  if (group.total == 0 || warp > warps) return;
  const ExpertWork work{group, min(group.total - group.first, Shape::kRows),
                        first_job * Shape::kTiles, jobs * Shape::kTiles,
                        ceil_div(set.inputs, kTileInputs)};
  if (warp == warps) return produce<Shape>(a, set, work, tiles, pipeline, header);

  const int which = warp >= jobs, job = warp - which * jobs;
  const StackedMatrix& matrix = set.matrices[which];
  const int offset = Shape::kRows * kRowBytes +
                     which * work.tiles * set.matrices[0].weight.tile_bytes +
                     job * Shape::kTiles * matrix.weight.tile_bytes;
  const int own_output = job * Shape::kTiles * kTileOutputs + lane / 4;

  // The epilogue's constants are loaded now, to keep their latency off the critical path.
  float scales[2 * Shape::kTiles];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    scales[i] = matrix.weight.scales[work.first_output_in(matrix) + own_output + 8 * i];
  }
  if (a.consumers_gather) {
    const RowGatherer<Shape::kRows> rows(a.in, set, header, work.rows);
    griddepcontrol_wait();
#pragma unroll 1
    for (int stage = warp; stage < set.stages; stage += warps) rows.request(pipeline, stage, stage);
  }

  typename Shape::Accumulator sums = {};
  MainLoop{pipeline, set.stages, set.stage_bytes, kExpertHeaderBytes, offset, work.k_tiles}
      .multiply<Shape>(matrix.weight.type, work.k_tiles, sums);
  pipeline.wait_epilogue_data();
  float biases[2 * Shape::kTiles] = {};
#pragma unroll
  for (int i = 0; matrix.bias && i < 2 * Shape::kTiles; ++i) {
    biases[i] = matrix.bias[work.first_output_in(matrix) + own_output + 8 * i];
  }
  const auto result = [&](int i, int j) {
    return fmaf(sum_at<Shape>(sums, i, j) * header.in_scales[row_of(j)], scales[i], biases[i]);
  };

  const int first_output = work.first_tile * kTileOutputs + own_output;
  if (!gated) {
#pragma unroll
    for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
      if (row_of(j) >= work.rows) break;
      const Assignment each = header.found.assignments[row_of(j)];
      float* first = a.out.at(each.slot(), each.row(), first_output);
#pragma unroll
      for (int i = 0; i < 2 * Shape::kTiles; ++i)
        first[8 * i] = result(i, j) * header.out_factors[row_of(j)];
    }
    return;
  }
  auto& exchange = reinterpret_cast<GluExchange<Shape>*>(shared + kExpertHeaderBytes)[job];
  exchange.trade(warps, which, result);
#pragma unroll
  for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
    const Assignment each = header.found.assignments[row_of(j)];
    uint16_t* first =
        a.gated.first.at(each.row(), first_output + 8 * which) + each.slot() * a.gated.stride;
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) {
      store_if(row_of(j) < work.rows, first + m * ActivationsView::kHalf,
               exchange.output(set.glu, which, result, m, j, header.out_factors[row_of(j)]));
    }
  }
}

}  // namespace draftline::cuda
