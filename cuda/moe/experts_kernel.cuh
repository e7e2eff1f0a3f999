// The grouped matmul of a MoE layer: one launch for gate and up, and one for down.
//
// An expert's rows are cut into groups, of as many rows as a warp has accumulators for, and its
// tiles into parts. A task is one group times one part; the shared expert's come first. The kernel
// is persistent: its blocks take the tasks in turn, and keep their pipelines full from one to the
// next. A block's warps are, in order:
//   consumers, which multiply;
//   a scheduler, which looks up each task in the routes (groups.cuh, task_queue.cuh);
//   one that gathers the rows;
//   and one or more that copy the weights.
//
// Batch invariance: an output is one chain of MMAs without split-K, wherever its row lands.
#pragma once

#include "cuda/gemm/glu.cuh"
#include "cuda/gemm/main_loop.cuh"
#include "cuda/gemm/weight_stream.cuh"
#include "cuda/moe/groups.cuh"
#include "cuda/moe/task_queue.cuh"

namespace draftline::cuda {

inline constexpr int kMaxExpertConsumers = 12, kMaxExpertWarps = 16;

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
  int jobs;   // of a group: one per warp, or if gated, one per pair of warps
  int parts;  // into which they are divided

  __device__ __forceinline__ int k_tiles() const { return ceil_div<unsigned>(inputs, kTileInputs); }
};

// Activations for each top-k slot.
struct SlotActivations {
  ActivationsView first;
  uint32_t stride;  // in values; 0 if all slots have the same rows
};

struct ExpertsArguments {
  ExpertSet sets[2];  // shared, routed
  int shared_tasks;
  Routes routes;
  const float* input_bounds;  // of the MoE layer's input, from which both launches get row scales
  SlotActivations in;
  SlotActivations gated;  // if set, it gets glu(matrix 0, matrix 1)
  SplitKSums out;         // otherwise this gets matrix 0 times the routing weight, a split per slot
  bool hopper;
  int consumers;  // warps
  int stages;
  int window;       // see WeightStream
  int stage_bytes;  // a stage holds the group's rows, then the part's tiles of each matrix
};

// What precedes the stages in shared memory. If gated, a GluExchange for each job follows them.
struct alignas(128) ExpertHeader {
  std::byte barriers[kBarrierBytes];
  TaskQueue::Storage queue;
};

inline constexpr int kExpertHeaderBytes = sizeof(ExpertHeader);

// The gated launch holds the next one back until the routes are known. So the down launch may read
// them, and fill its pipeline with weights, before its own PDL wait. One thread is enough to
// release a launch for its whole block, so only the scheduler may do so.
__device__ __forceinline__ void wait_for_routes(const ExpertsArguments& a) {
  if (a.gated.first.values) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
}

// A task's number within its set, taken apart.
template <typename Shape>
struct TaskNumber {
  int group, first_tile, tiles;

  __device__ __forceinline__ TaskNumber(const ExpertSet& set, unsigned number) {
    const unsigned parts = set.parts, part = number % parts;
    group = computed_now(number / parts);
    first_tile = computed_now(set.jobs * part / parts * Shape::kTiles);
    tiles = computed_now(set.jobs * (part + 1) / parts * Shape::kTiles - first_tile);
  }
};

template <typename Shape>
__device__ __forceinline__ void schedule(const ExpertsArguments& a, TaskQueue queue) {
  const int lane = threadIdx.x % kWarp;
  const bool gated = a.gated.first.values;
  // list(assignments) fills in the group's rows.
  const auto push = [&](int which, const TaskNumber<Shape>& number, const RowGroup& group,
                        auto list) {
    const ExpertSet& set = a.sets[which];
    const int rows = min(group.total - group.first, Shape::kRows);
    const int place = set.slots ? __ldcg(set.slots + group.expert) - 1 : group.expert;
    ExpertTask& task = queue.task();
    queue.wait_for_room();
    const bool read_once = group.total <= Shape::kRows;
    if (lane == 0) {
      task.tiles = {rows, which, group.expert, place, number.first_tile, number.tiles, read_once};
    }
    queue.publish(TaskQueue::kTiles);
    if (rows == 0) return;

    list(task.assignments);
    __syncwarp();
    const Assignment own = task.assignments[min(lane, rows - 1)];
    const float input_bound = __ldcg(a.input_bounds + own.row());
    const float routing_weight = gated ? 0 : __ldcg(a.routes.weight(own));
    const float hidden_bound = set.glu.bound(input_bound);
    task.in_scales[lane] = load_scale(gated ? input_bound : hidden_bound);
    task.out_factors[lane] = gated ? store_scale(hidden_bound) : routing_weight;
    queue.publish(TaskQueue::kRows);
    queue.advance();
  };

  // The shared expert takes every row, so its weights need not wait for the routes.
  int next = blockIdx.x;
#pragma unroll 1
  for (; next < a.shared_tasks; next += gridDim.x) {
    const TaskNumber<Shape> number(a.sets[0], next);
    const RowGroup group{0, number.group * Shape::kRows, a.routes.rows};
    push(0, number, group, [&](Assignment* out) {
      out[lane] = Assignment::of(group.first + lane, a.routes.top_k);
      wait_for_routes(a);
    });
  }
  next -= a.shared_tasks;
  TaskNumber<Shape> number(a.sets[1], next);
  wait_for_routes(a);
  // A single row has a group for each of its assignments, and they are quicker to find.
#pragma unroll 1
  for (; Shape::kRows == 8 && a.routes.rows == 1;
       number = TaskNumber<Shape>(a.sets[1], next += gridDim.x)) {
    const bool exists = number.group < a.routes.top_k;
    const RowGroup group{exists ? __ldcg(&a.routes.listed[number.group].expert) : 0, 0, exists};
    push(1, number, group, [&](Assignment* out) { out[lane] = Assignment::of(0, number.group); });
    if (!exists) return;
  }
  const GroupFinder<Shape::kRows> finder(a.routes);
#pragma unroll 1
  for (;; number = TaskNumber<Shape>(a.sets[1], next += gridDim.x)) {
    const RowGroup group = finder.find(number.group);
    push(1, number, group, [&](Assignment* out) { finder.list(group, out); });
    if (group.total == 0) return;
  }
}

// Half a warp gathers a row, a chunk to a lane. A row's swizzle in the batch differs from that in
// its group (see ActivationsView).
template <typename Shape>
__device__ __forceinline__ void gather_rows(const ExpertsArguments& a, TaskQueue queue,
                                            const Pipeline& pipeline) {
  const int chunk = threadIdx.x % 16, odd = threadIdx.x % kWarp / 16;
  const int first = kExpertHeaderBytes + chunk_bytes(odd, chunk);
  PipelineState at;
#pragma unroll 1
  for (ExpertTask::Tiles tiles; (tiles = queue.next()).rows > 0;) {
    queue.wait_for_rows();
    // A lane's chunks are chosen so that their places in a stage are constant distances apart.
    uint32_t sources[Shape::kRows / 2];
#pragma unroll
    for (int row = 0; row < Shape::kRows; row += 2) {
      const Assignment each = queue.task().assignments[min(row + odd, tiles.rows - 1)];
      sources[row / 2] =
          each.slot() * a.in.stride + ActivationsView::chunk_offset(each.row(), chunk ^ row % 8);
    }
    queue.pop();
    const uint16_t* from = a.in.first.values;
    int inputs_left = a.sets[tiles.set].inputs;
    griddepcontrol_wait();
#pragma unroll 1
    for (; inputs_left > 0; inputs_left -= kTileInputs, at.advance(a.stages)) {
      // The hidden activations have no padding. Each group of 32 inputs has four bytes of a chunk.
      const int bytes = 4 * min(inputs_left, kTileInputs) / kGroup;
      pipeline.wait_empty(at);
#pragma unroll
      for (int row = 0; row < Shape::kRows; row += 2) {
        if (row + odd < tiles.rows)
          pipeline.gather(first + at.stage * a.stage_bytes + chunk_bytes(row, row % 8),
                          from + sources[row / 2], bytes);
      }
      pipeline.commit_rows(at.stage);
      from += a.in.first.max_rows * kTileInputs;
      __syncwarp();
    }
  }
  Pipeline::finish();
}

// From the start of a stage to a task's tiles of one matrix.
template <typename Shape>
__device__ __forceinline__ int tiles_offset(const ExpertSet& set, const ExpertTask::Tiles& tiles,
                                            int which) {
  return Shape::kRows * kRowBytes + which * tiles.count * set.matrices[0].weight.tile_bytes;
}

// Lanes 0 and 1 copy one matrix each.
template <typename Shape>
__device__ __forceinline__ void copy_weights(const ExpertsArguments& a, TaskQueue queue,
                                             const Pipeline& pipeline) {
  const int lane = threadIdx.x % kWarp, which = lane % 2;
  WeightStream weights(a.stages, a.stage_bytes, a.window);
#pragma unroll 1
  for (ExpertTask::Tiles tiles; (tiles = queue.next()).rows > 0;) {
    const ExpertSet& set = a.sets[tiles.set];
    const StackedMatrix& matrix = set.matrices[which];
    weights.start({matrix.weight.tile(
                       0, matrix.first_tile + tiles.place * matrix.tile_stride + tiles.first_tile),
                   static_cast<uint32_t>(matrix.weight.offset(1, 0)),
                   kExpertHeaderBytes + tiles_offset<Shape>(set, tiles, which),
                   lane < 2 ? tiles.count * matrix.weight.tile_bytes : 0, tiles.read_once});
#pragma unroll 1
    for (int k_tile = 0; k_tile < set.k_tiles(); ++k_tile) weights.request(pipeline);
    queue.pop();
  }
  Pipeline::finish();
}

// One consumer warp's share of a task. `loop` stands at the task's first stage.
template <typename Shape>
__device__ __forceinline__ void multiply(const ExpertsArguments& a, const ExpertTask::Tiles& tiles,
                                         const TaskQueue& queue, MainLoop& loop, int warp) {
  const bool gated = a.gated.first.values;
  const ExpertSet& set = a.sets[tiles.set];
  // A warp without tiles of its own must still release the stages, so it repeats the last job.
  const int which = gated ? warp % 2 : 0, job = gated ? warp / 2 : warp;
  const int tile = min(job * Shape::kTiles, tiles.count - Shape::kTiles);
  const int rows = tile == job * Shape::kTiles ? tiles.rows : 0;  // to store
  const StackedMatrix& matrix = set.matrices[which];
  const int first_output = (tiles.first_tile + tile) * kTileOutputs + threadIdx.x % kWarp / 4;
  const int stacked =
      (matrix.first_tile + tiles.expert * matrix.tile_stride) * kTileOutputs + first_output;

  // The epilogue's constants are loaded now, to keep their latency off the critical path.
  float scales[2 * Shape::kTiles], biases[2 * Shape::kTiles];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    scales[i] = matrix.weight.scales[stacked + 8 * i];
    biases[i] = matrix.bias ? matrix.bias[stacked + 8 * i] : 0;
  }
  typename Shape::Accumulator sums = {};
  loop.tiles_offset = tiles_offset<Shape>(set, tiles, which) + tile * matrix.weight.tile_bytes;
  loop.multiply<Shape>(matrix.weight.type, set.k_tiles(), sums);

  queue.wait_for_rows();
  const ExpertTask& task = queue.task();
  const auto result = [&](int i, int j) {
    return fmaf(sum_at<Shape>(sums, i, j) * task.in_scales[row_of(j)], scales[i], biases[i]);
  };
  if (!gated) {
#pragma unroll
    for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
      if (row_of(j) >= rows) break;
      const Assignment each = task.assignments[row_of(j)];
      float* first = a.out.at(each.slot(), each.row(), first_output);
#pragma unroll
      for (int i = 0; i < 2 * Shape::kTiles; ++i)
        first[8 * i] = result(i, j) * task.out_factors[row_of(j)];
    }
    return;
  }
  extern __shared__ __align__(1024) std::byte shared[];
  auto& exchange = reinterpret_cast<GluExchange<Shape>*>(shared + kExpertHeaderBytes +
                                                         a.stages * a.stage_bytes)[job];
  exchange.trade(a.consumers, which, result);
#pragma unroll
  for (int j = 0; j < 2 * Shape::kRowTiles; ++j) {
    const Assignment each = task.assignments[row_of(j)];
    uint16_t* first =
        a.gated.first.at(each.row(), first_output + 8 * which) + each.slot() * a.gated.stride;
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) {
      store_if(row_of(j) < rows, first + m * ActivationsView::kHalf,
               exchange.output(set.glu, which, result, m, j, task.out_factors[row_of(j)]));
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kMaxExpertWarps* kWarp, Shape::kBlocksPerSm)
    experts_kernel(const __grid_constant__ ExpertsArguments a) {
  extern __shared__ __align__(1024) std::byte shared[];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), warps = blockDim.x / kWarp;
  const int scheduler = a.consumers, gatherer = scheduler + 1, first_copier = gatherer + 1;
  const Pipeline pipeline(shared, a.hopper, warp - first_copier, warps - first_copier);
  TaskQueue queue(reinterpret_cast<ExpertHeader*>(shared)->queue);
  if (warp == scheduler) queue.init(warps - 1);
  pipeline.init(warp, a.consumers, a.stages, 1);
  if (warp == scheduler) return schedule<Shape>(a, queue);
  if (warp == gatherer) return gather_rows<Shape>(a, queue, pipeline);
  if (warp >= first_copier) return copy_weights<Shape>(a, queue, pipeline);

  MainLoop loop{pipeline, a.stages, a.stage_bytes, kExpertHeaderBytes, 0, MainLoop::kEndless};
#pragma unroll 1
  for (ExpertTask::Tiles tiles; (tiles = queue.next()).rows > 0; queue.pop())
    multiply<Shape>(a, tiles, queue, loop, warp);
}

}  // namespace draftline::cuda
