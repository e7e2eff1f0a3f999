#include <algorithm>

#include "cuda/common/reduce.cuh"
#include "cuda/offload/expert_cache.h"

namespace draftline::cuda {
namespace {

// From this many rows for the mean expert, copying the few that go unused costs less than waiting
// for the router.
constexpr int kPrefetchRowsPerExpert = 32;

constexpr int kAssignThreads = 512;
constexpr int kFillThreads = 1024, kFillLoads = 4;  // the loads that a thread has in flight
// PCIe is kept busy by a few SMs, and during a prefetch the others have work of their own.
constexpr int kFillBlocks = 32, kPrefetchBlocks = 8;

struct ThreadBlock {
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kAssignThreads; }
  __device__ static Rank rank(bool condition) {
    __shared__ int warp_totals[kWarp];
    const int before = block_exclusive_sum<int>(condition, warp_totals);
    return {before, __syncthreads_count(condition)};
  }
};

struct AssignArguments {
  SlotTable table;
  SlotRequest request;
};

__global__ void __launch_bounds__(kAssignThreads) assign_slots_kernel(AssignArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  ThreadBlock block;
  assign_slots(a.table, a.request, block);
}

// An expert's part of a stacked matrix is a run of tiles in each K tile. Sizes are in 16 bytes.
struct Runs {
  const uint4* host;
  uint4* cache;
  uint32_t length;
  uint32_t total;                    // over all K tiles; 0 for no matrix
  size_t host_stride, cache_stride;  // from one K tile to the next
};

struct FillArguments {
  SlotTable table;
  int layer;
  Runs matrices[3];
};

// Copies the missing experts to their slots, reading host memory directly.
__global__ void __launch_bounds__(kFillThreads)
    fill_slots_kernel(const __grid_constant__ FillArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const uint32_t threads = gridDim.x * kFillThreads;
  const int missing = a.table.state->missing;
  for (int i = 0; i < missing; ++i) {
    const int expert = a.table.missing[i], slot = a.table.slot(a.layer, expert);
    for (const Runs& runs : a.matrices) {
      const uint4* from = runs.host + static_cast<size_t>(expert) * runs.length;
      uint4* to = runs.cache + static_cast<size_t>(slot) * runs.length;
      for (uint32_t first = blockIdx.x * kFillThreads + threadIdx.x; first < runs.total;
           first += kFillLoads * threads) {
        uint4 words[kFillLoads];
#pragma unroll
        for (int j = 0; j < kFillLoads; ++j) {
          const uint32_t at = first + j * threads;
          if (at < runs.total)
            words[j] = __ldcs(from + at / runs.length * runs.host_stride + at % runs.length);
        }
#pragma unroll
        for (int j = 0; j < kFillLoads; ++j) {
          const uint32_t at = first + j * threads;
          if (at < runs.total)
            to[at / runs.length * runs.cache_stride + at % runs.length] = words[j];
        }
      }
    }
  }
}

// Gate and up may be one weight.
std::vector<const ExpertMatrix*> distinct_matrices(const Experts& experts) {
  if (experts.gate.weight == experts.up.weight) return {&experts.gate, &experts.down};
  return {&experts.gate, &experts.up, &experts.down};
}

// Of one expert in one K tile.
size_t run_bytes(const ExpertMatrix& matrix) {
  return view_of(*matrix.weight).offset(0, matrix.stride / kTileOutputs);
}

int k_tiles_of(const ExpertMatrix& matrix) { return ceil_div(matrix.weight->inputs, kTileInputs); }

}  // namespace

SlotCache::SlotCache(Stream& stream, const Experts& like, int layers, int slots)
    : stream_(stream), prefetcher_(stream) {
  const size_t entries = static_cast<size_t>(layers) * like.count, slot_count = slots;
  table_memory_ = stream.allocate(sizeof(SlotState) +
                                  sizeof(int32_t) * (entries + 2 * slot_count + like.count));
  auto* state = reinterpret_cast<SlotState*>(table_memory_.get());
  auto* slot_of = reinterpret_cast<int32_t*>(state + 1);
  int32_t* owner = slot_of + entries;
  table_ = {
      layers, like.count, slots, state, slot_of, owner, owner + slot_count, owner + 2 * slot_count};
  for (const ExpertMatrix* matrix : distinct_matrices(like)) {
    tiles_.push_back(stream.allocate(run_bytes(*matrix) * slots * k_tiles_of(*matrix)));
  }
}

ExpertReads SlotCache::reads() {
  const auto* state = static_cast<const SlotState*>(stream_.fetch(table_.state, sizeof(SlotState)));
  return {state->reads, state->misses};
}

WeightView SlotCache::view(const Experts& experts, const ExpertMatrix& matrix) const {
  const auto matrices = distinct_matrices(experts);
  const auto found = std::ranges::find(matrices, matrix.weight, &ExpertMatrix::weight);
  WeightView view = view_of(*matrix.weight);
  view.tiles = tiles_[found - matrices.begin()].get();
  view.tile_count = table_.slots * (matrix.stride / kTileOutputs);
  return view;
}

bool SlotCache::prefetch(const Experts& experts, int assignments) {
  if (assignments < kPrefetchRowsPerExpert * experts.count || table_.slots < 2 * experts.count)
    return false;
  prefetcher_.begin_step([&](cudaStream_t side, int) {
    const int running = previous_layer_ == experts.cache_layer ? -1 : previous_layer_;
    fill(experts, {experts.cache_layer, nullptr, running}, side);
  });
  previous_layer_ = experts.cache_layer;
  return true;
}

void SlotCache::fetch(const Experts& experts, const uint32_t* counts) {
  prefetcher_.drain();  // or a later prefetch could change the table at the same time
  fill(experts, {experts.cache_layer, counts, -1}, nullptr);
}

void SlotCache::fill(const Experts& experts, const SlotRequest& request, cudaStream_t side) {
  FillArguments a{table_, request.layer};
  size_t index = 0;
  for (const ExpertMatrix* matrix : distinct_matrices(experts)) {
    const WeightView& host = view_of(*matrix->weight);
    const auto length = static_cast<uint32_t>(run_bytes(*matrix) / sizeof(uint4));
    a.matrices[index] = {reinterpret_cast<const uint4*>(host.tiles),
                         reinterpret_cast<uint4*>(tiles_[index].get()),
                         length,
                         length * k_tiles_of(*matrix),
                         host.offset(1, 0) / sizeof(uint4),
                         size_t{length} * table_.slots};
    ++index;
  }
  stream_.launch(assign_slots_kernel, {.grid = dim3(1), .threads = kAssignThreads, .side = side},
                 {table_, request});
  stream_.launch(
      fill_slots_kernel,
      {.grid = dim3(side ? kPrefetchBlocks : kFillBlocks), .threads = kFillThreads, .side = side},
      a);
}

}  // namespace draftline::cuda
