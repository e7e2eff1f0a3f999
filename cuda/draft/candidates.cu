// Top-k over each draft's logits, and DFlash2's choice of a path through those candidates.
//
// Top-k never sorts a row. Its k best values lie in the k runs with the best maxima, so one kernel
// finds the maxima and a block per row selects twice: among those, then within the chosen runs.
// Ranks are distinct and are sorted at the end, so the order of the integer atomics is harmless.
#include "cuda/common/ptx.cuh"
#include "cuda/common/radix_select.cuh"
#include "cuda/draft/drafting.h"

namespace draftline::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;  // columns; 32 bytes is the least that memory delivers

struct MaxArguments {
  const float* logits;
  int columns;
  DraftStep step;
  float* out;
};

__global__ void __launch_bounds__(kThreads) max_kernel(MaxArguments a) {
  griddepcontrol_launch_dependents();
  const DraftSequence span = a.step.sequences.spans[blockIdx.y];
  griddepcontrol_wait();
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= a.columns) return;
  float best = -INFINITY;
#pragma unroll 8
  for (int index = a.step.index; index < span.drafts; ++index) {
    const float logit =
        a.logits[static_cast<size_t>(span.first_draft + index) * a.columns + column];
    if (logit > best) best = logit;
  }
  a.out[size_t{blockIdx.y} * a.columns + column] = best;
}

struct TopArguments {
  const float* logits;
  int columns;
  int k;
  int runs;
  Rank* maxima;     // [row][run]
  int32_t* chosen;  // [row][k], runs
  int32_t* ids;
  float* values;
};

// Zero, which is below every rank, past the end of the row.
__device__ __forceinline__ Rank rank_at(const float* row, int columns, int column) {
  return column < columns ? rank_of(row[column], column) : 0;
}

__global__ void __launch_bounds__(kThreads) maxima_kernel(TopArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int run = blockIdx.x * kThreads + threadIdx.x;
  if (run >= a.runs) return;
  const float* row = a.logits + size_t{blockIdx.y} * a.columns;
  Rank best = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) best = max(best, rank_at(row, a.columns, run * kRun + i));
  a.maxima[size_t{blockIdx.y} * a.runs + run] = best;
}

// Calls keep(place, rank) for the `wanted` best of get(0) to get(count - 1), each with a place of
// its own below `wanted`. There must be that many that are not zero. A selection goes over the
// ranks several times, so as many as fit are held in registers.
template <typename Get, typename Keep>
__device__ __forceinline__ void keep_best(int count, int wanted, Get get, Keep keep) {
  constexpr int kHeld = 19;  // a thread's share of the runs in Qwen3's vocabulary
  __shared__ int kept;
  Rank held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int index = threadIdx.x + i * kSelectThreads;
    held[i] = index < count ? get(index) : 0;
  }
  const auto each = [&](auto visit) {
#pragma unroll
    for (const Rank rank : held) {
      if (rank != 0) visit(rank);
    }
#pragma unroll 2
    for (int index = threadIdx.x + kHeld * kSelectThreads; index < count; index += kSelectThreads) {
      if (const Rank rank = get(index); rank != 0) visit(rank);
    }
  };
  if (threadIdx.x == 0) kept = 0;
  const Rank cutoff = radix_select(each, [](Rank) { return 1U; }, wanted);
  each([&](Rank rank) {
    if (rank >= cutoff) keep(atomicAdd(&kept, 1), rank);
  });
  __syncthreads();
}

// A bitonic sort, best first. `count` is a power of two.
__device__ __forceinline__ void sort_ranks(Rank* ranks, int count) {
  for (int size = 2; size <= count; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < count / 2; pair += kSelectThreads) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const Rank x = ranks[low], y = ranks[high];
        if ((x < y) == ((low & size) == 0)) ranks[low] = y, ranks[high] = x;
      }
      // A warp's pairs are 64 neighbours for as long as the distances are short.
      if (distance > kWarp || (distance == 1 && size > kWarp)) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kSelectThreads, 1) top_k_kernel(TopArguments a) {
  __shared__ Rank best[kMaxTopK];
  griddepcontrol_launch_dependents();
  int padded = 1;
  while (padded < a.k) padded *= 2;
  for (int i = threadIdx.x; i < padded; i += kSelectThreads) best[i] = 0;
  griddepcontrol_wait();

  const size_t row = blockIdx.x;
  const float* logits = a.logits + row * a.columns;
  const Rank* maxima = a.maxima + row * a.runs;
  int32_t* chosen = a.chosen + row * a.k;
  const int runs = min(a.k, a.runs);
  keep_best(
      a.runs, runs, [&](int run) { return maxima[run]; },
      [&](int place, Rank rank) { chosen[place] = token_of(rank) / kRun; });
  keep_best(
      runs * kRun, a.k,
      [&](int i) { return rank_at(logits, a.columns, chosen[i / kRun] * kRun + i % kRun); },
      [&](int place, Rank rank) { best[place] = rank; });
  sort_ranks(best, padded);

  for (int i = threadIdx.x; i < a.k; i += kSelectThreads) {
    const int32_t id = token_of(best[i]);
    a.ids[row * a.k + i] = id;
    a.values[row * a.k + i] = logits[id];
  }
}

struct EdgeArguments {
  Candidates candidates;
  DraftSequences sequences;
  float* scores;
};

// A block takes one predecessor of one draft, and its warps take the successors in turn.
__global__ void __launch_bounds__(kThreads) edges_kernel(EdgeArguments a) {
  griddepcontrol_launch_dependents();
  const Candidates& c = a.candidates;
  const int index = blockIdx.y, sequence = blockIdx.z, lane = threadIdx.x % kWarp;
  const int draft = DraftStep{a.sequences, index}.draft(sequence);
  griddepcontrol_wait();
  if (draft < 0) return;

  const size_t first = static_cast<size_t>(draft) * c.count;
  const float* hidden = c.hidden + static_cast<size_t>(draft) * c.rank;
  const float* from = index == 0 ? c.anchors + static_cast<size_t>(sequence) * c.rank
                                 : c.predecessors + (first - c.count + blockIdx.x) * c.rank;
  float* scores =
      a.scores +
      ((static_cast<size_t>(sequence) * a.sequences.longest + index) * c.count + blockIdx.x) *
          c.count;
  for (int b = threadIdx.x / kWarp; b < c.count; b += kThreads / kWarp) {
    const float* to = c.successors + (first + b) * c.rank;
    float sum = 0;
#pragma unroll 8
    for (int r = lane; r < c.rank; r += kWarp) sum = fmaf(from[r] * hidden[r], to[r], sum);
    sum = warp_reduce(sum, Sum{});
    if (lane == 0) scores[b] = c.values[first + b] + sum;
  }
}

struct WalkArguments {
  const float* scores;
  const int32_t* ids;
  int count;
  DraftSequences sequences;
  DraftSlots slots;
};

// A warp takes a sequence.
__global__ void __launch_bounds__(kWarp) walk_kernel(WalkArguments a) {
  griddepcontrol_launch_dependents();
  const size_t sequence = blockIdx.x;
  const DraftSequence span = a.sequences.spans[sequence];
  griddepcontrol_wait();
  int taken = 0;
  for (int index = 0; index < span.drafts; ++index) {
    const size_t draft = span.first_draft + index;
    const SamplingRow& params = a.slots.sampling_rows[draft];
    const uint64_t key = noise_key(params.sampling.seed, params.position);
    const int32_t* tokens = a.ids + draft * a.count;
    const float* scores =
        a.scores + ((sequence * a.sequences.longest + index) * a.count + taken) * a.count;
    Rank winner = 0;
    for (int i = threadIdx.x; i < a.count; i += kWarp) {
      const float score = noisy_score(scores[i], params.sampling.temperature, key, tokens[i]);
      winner = max(winner, Rank{rank_of(score, i)});
    }
    taken = token_of(warp_reduce(winner, Max{}));
    if (threadIdx.x == 0) a.slots.tokens[params.slot] = tokens[taken];
  }
}

}  // namespace

void CudaDraftOps::max_from_step(const float* logits, int columns, const DraftStep& step,
                                 float* out) {
  stream_.launch(max_kernel, {dim3(ceil_div(columns, kThreads), step.sequences.count), kThreads},
                 {logits, columns, step, out});
}

void CudaDraftOps::top_k(const float* logits, int rows, int columns, int k, int32_t* ids,
                         float* values) {
  check_top_k(k, columns);
  const int runs = ceil_div(columns, kRun);
  const size_t maxima_bytes = sizeof(Rank) * rows * runs;
  std::byte* workspace = stream_.workspace(maxima_bytes + sizeof(int32_t) * rows * k);
  const TopArguments arguments{logits,
                               columns,
                               k,
                               runs,
                               reinterpret_cast<Rank*>(workspace),
                               reinterpret_cast<int32_t*>(workspace + maxima_bytes),
                               ids,
                               values};
  stream_.launch(maxima_kernel, {dim3(ceil_div(runs, kThreads), rows), kThreads}, arguments);
  stream_.launch(top_k_kernel, {dim3(rows), kSelectThreads}, arguments);
}

void CudaDraftOps::score_edges(const Candidates& candidates, const DraftSequences& sequences,
                               const Lattice& lattice) {
  check_lattice(lattice, sequences, candidates.count);
  stream_.launch(edges_kernel,
                 {dim3(candidates.count, sequences.longest, sequences.count), kThreads},
                 {candidates, sequences, lattice.scores});
}

void CudaDraftOps::walk(const Lattice& lattice, const int32_t* ids, int count,
                        const DraftSequences& sequences, const DraftSlots& slots) {
  check_lattice(lattice, sequences, count);
  stream_.launch(walk_kernel, {dim3(sequences.count), kWarp},
                 {lattice.scores, ids, count, sequences, slots});
}

}  // namespace draftline::cuda
