// The grouped matmul of a MoE layer: one launch for gate and up, and one for down.
//
// An expert's rows are cut into groups, of as many rows as a warp has accumulators for. A block
// multiplies one group by some of that expert's tiles. The grid allows for the most groups that the
// batch could make; each block finds its group from the experts' counts, or exits. Blocks are
// small, so that while one starts or ends, others on its SM keep the memory busy. The shared
// expert's blocks come first in the same grid.
//
// Batch invariance: an output is one chain of MMAs without split-K, wherever its row lands.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/glu.cuh"
#include "cuda/moe/routing.h"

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
};

struct RowGroup {
  int expert;
  int first;  // among the expert's assignments
  int total;  // the expert's assignments; 0 if there is no such group
};

// What precedes the stages in shared memory. The producer warp fills the arrays for the epilogue.
struct alignas(128) ExpertHeader {
  std::byte barriers[kBarrierBytes];
  RowGroup group;
  Assignment assignments[kWarp];
  float in_scales[kWarp];
  float out_factors[kWarp];  // the row's scale if gated, and otherwise its routing weight
};

inline constexpr int kExpertHeaderBytes = sizeof(ExpertHeader);

// Called by one warp. Groups are numbered through the experts in order. So an expert's groups run
// at the same time, and all but one of them find its weights in L2.
template <typename Shape>
__device__ __forceinline__ void find_group(const Routes& routes, int index, RowGroup& group) {
  constexpr int kEach = kMaxExperts / kWarp;
  const int lane = threadIdx.x;
  unsigned counts[kEach];
#pragma unroll
  for (int i = 0; i < kEach; i += 4) {
    const uint4 four = __ldcg(reinterpret_cast<const uint4*>(routes.counts + kEach * lane + i));
    counts[i] = four.x, counts[i + 1] = four.y, counts[i + 2] = four.z, counts[i + 3] = four.w;
  }
  const auto groups_of = [&](int i) -> int { return ceil_div<unsigned>(counts[i], Shape::kRows); };
  int own = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) own += groups_of(i);
  const int end = warp_inclusive_sum(own);

  if (lane == kWarp - 1 && index >= end) group = {};
  index -= end - own;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (index >= 0 && index < groups_of(i)) {
      group = {kEach * lane + i, index * Shape::kRows, static_cast<int>(counts[i])};
    }
    index -= groups_of(i);
  }
}

// What a block multiplies.
struct ExpertWork {
  RowGroup group;
  int rows;
  Assignment own;  // in the producer warp, lane i has the group's row i
  int cache_slot;  // where the expert's tiles are; without a cache, its own index
  int first_tile;  // within the expert
  int tiles;       // of each matrix
  int k_tiles;

  __device__ __forceinline__ Assignment assignment(int i) const {
    return {__shfl_sync(kAllLanes, own.code, i)};
  }
  __device__ __forceinline__ int first_output_in(const StackedMatrix& matrix) const {
    return (matrix.first_tile + group.expert * matrix.tile_stride + first_tile) * kTileOutputs;
  }
  __device__ __forceinline__ int first_tile_in(const StackedMatrix& matrix) const {
    return matrix.first_tile + cache_slot * matrix.tile_stride + first_tile;
  }
};

// Called by a warp, whose lanes 0 and 1 copy one matrix each.
template <typename Shape>
__device__ __forceinline__ void request_weights(const ExpertSet& set, const ExpertWork& work,
                                                const Pipeline& pipeline, int k_tile, int stage) {
  const auto bytes_of = [&](int i) { return work.tiles * set.matrices[i].weight.tile_bytes; };
  const int lane = threadIdx.x % kWarp, which = lane % 2;
  const StackedMatrix& matrix = set.matrices[which];
  StageCopy own{matrix.weight.tile(k_tile, work.first_tile_in(matrix)), 0,
                kExpertHeaderBytes + Shape::kRows * kRowBytes + which * bytes_of(0),
                lane < 2 ? bytes_of(which) : 0, work.group.total <= Shape::kRows};
  pipeline.expect_tx(stage, bytes_of(0) + bytes_of(1));
  pipeline.copy(stage, set.stage_bytes, own, true);
}

// With TMA, the consumer warps have requested the weights for the first trip around the stages.
template <typename Shape>
__device__ __forceinline__ void produce(const ExpertsArguments& a, const ExpertSet& set,
                                        const ExpertWork& work, const Pipeline& pipeline,
                                        ExpertHeader& header) {
  const int lane = threadIdx.x % kWarp, early = a.hopper ? set.stages : 0;
  // Half a warp gathers a row, in runs of 8 values. Odd rows are swizzled (see ActivationsView),
  // and a row can be odd in the batch but even in its group, or the reverse.
  const int run = threadIdx.x % 16, odd = threadIdx.x % kWarp / 16;
  uint32_t sources[Shape::kRows / 2];
#pragma unroll
  for (int i = 0; i < Shape::kRows / 2; ++i) {
    const Assignment each = work.assignment(2 * i + odd);
    sources[i] =
        each.slot() * a.in.stride + each.row() * kTileInputs + 8 * (run ^ (each.row() % 2 * 4));
  }
  const int offset = kExpertHeaderBytes + odd * kRowBytes + 16 * (run ^ (odd * 4));
  griddepcontrol_wait();
  const bool gated = a.gated.first.values;
  const float input_bound = __ldcg(a.input_bounds + work.own.row());
  const float routing_weight = gated ? 0 : __ldcg(a.routes.weight(work.own));

  PipelineState at;
#pragma unroll 1
  for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile, at.advance(set.stages)) {
    if (k_tile >= set.stages) pipeline.wait_empty(at);
    if (k_tile >= early) request_weights<Shape>(set, work, pipeline, k_tile, at.stage);
    const uint16_t* rows = a.in.first.k_tile(k_tile, 0);
    const bool valid = k_tile * kTileInputs + run % 4 * kGroup < set.inputs;
#pragma unroll
    for (int i = 0; i < Shape::kRows / 2; ++i) {
      if (2 * i + odd < work.rows) {
        pipeline.gather(offset + at.stage * set.stage_bytes + 2 * i * kRowBytes, rows + sources[i],
                        valid);
      }
    }
    pipeline.commit(at.stage, true);
  }

  const float hidden_bound = set.glu.bound(input_bound);
  header.assignments[lane] = work.own;
  header.in_scales[lane] = load_scale(gated ? input_bound : hidden_bound);
  header.out_factors[lane] = gated ? store_scale(hidden_bound) : routing_weight;
}

template <typename Shape>
__global__ void __launch_bounds__((kMaxExpertWarps<Shape> + 1) * kWarp, kExpertBlocksPerSm<Shape>)
    experts_kernel(const __grid_constant__ ExpertsArguments a) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool gated = a.gated.first.values, routed = blockIdx.x >= a.shared_blocks;
  const ExpertSet& set = a.sets[routed];
  const int block = blockIdx.x - (routed ? a.shared_blocks : 0);
  const int first_job = set.jobs * (block % set.blocks) / set.blocks;
  const int jobs = set.jobs * (block % set.blocks + 1) / set.blocks - first_job;
  const int warps = gated ? 2 * jobs : jobs;
  auto& header = *reinterpret_cast<ExpertHeader*>(shared);
  const Pipeline pipeline(shared, a.hopper);
  pipeline.init(set.stages, warps, true);

  // The gated launch holds the next one back until the routes are known. So the down launch may
  // read them, and fill its pipeline with weights, before its own PDL wait.
  if (gated && routed) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (routed && warp == 0) find_group<Shape>(a.routes, block / set.blocks, header.group);
  __syncthreads();

  const RowGroup group =
      routed ? header.group : RowGroup{0, block / set.blocks * Shape::kRows, a.routes.rows};
  if (group.total == 0 || warp > warps) return;
  ExpertWork work{group,
                  min(group.total - group.first, Shape::kRows),
                  {},
                  set.slots ? __ldcg(set.slots + group.expert) - 1 : group.expert,
                  first_job * Shape::kTiles,
                  jobs * Shape::kTiles,
                  ceil_div(set.inputs, kTileInputs)};
  if (warp == warps) {
    if (lane < work.rows) {
      work.own = routed
                     ? Assignment{__ldcg(a.routes.assigned_to(group.expert) + group.first + lane)}
                     : Assignment::of(group.first + lane, a.routes.top_k);
    }
    produce<Shape>(a, set, work, pipeline, header);
    pipeline.publish_epilogue_data();
    return Pipeline::finish();
  }

  // Issuing a TMA copy takes a warp about 100 clocks, so the consumers share the first ones.
#pragma unroll 1
  for (int stage = warp; a.hopper && stage < set.stages; stage += warps) {
    request_weights<Shape>(set, work, pipeline, stage, stage);
  }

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
  griddepcontrol_wait();

  typename Shape::Accumulator sums = {};
  with_format(matrix.weight.type, [&](auto tag) {
    PipelineState at;
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile, at.advance(set.stages)) {
      const std::byte* stage = pipeline.data(kExpertHeaderBytes + at.stage * set.stage_bytes);
      pipeline.wait_full(at);
      multiply_k_tile<Shape, typename decltype(tag)::type>(stage, stage + offset, sums);
      if (k_tile + set.stages < work.k_tiles) pipeline.release(at.stage);
    }
  });
  pipeline.wait_epilogue_data();
  float biases[2 * Shape::kTiles] = {};
#pragma unroll
  for (int i = 0; matrix.bias && i < 2 * Shape::kTiles; ++i) {
    biases[i] = matrix.bias[work.first_output_in(matrix) + own_output + 8 * i];
  }
  const auto result = [&](int i, int j) {
    return fmaf(sum_at<Shape>(sums, i, j) * header.in_scales[row_of(j)], scales[i], biases[i]);
  };

  auto& ups = reinterpret_cast<UpResults<Shape>*>(shared + kExpertHeaderBytes)[job];
  if (gated) {
    exchange_up_results<Shape>(warps, which == 1, ups, result);
    if (which == 1) return;
  }
#pragma unroll
  for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
    const Assignment each = header.assignments[row_of(j)];
    const float factor = header.out_factors[row_of(j)];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kTiles; ++i) {
      const int output = work.first_tile * kTileOutputs + own_output + 8 * i;
      const float sum = result(i, j);
      if (row_of(j) >= work.rows) continue;
      if (gated) {
        a.gated.first.at(each.row(), output)[each.slot() * a.gated.stride] =
            __half_as_ushort(__float2half_rn(set.glu(sum, ups[i][j][lane]) * factor));
      } else {
        *a.out.at(each.slot(), each.row(), output) = sum * factor;
      }
    }
  }
}

}  // namespace draftline::cuda
