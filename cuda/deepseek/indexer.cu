// The indexer of sparse attention: one kernel scores every compressed key that a row sees, and
// another selects the top-k. One warp computes each score, so the grid changes no bit.
#include <algorithm>

#include "cuda/common/head_size.h"
#include "cuda/common/layout.h"
#include "cuda/common/radix_select.cuh"
#include "cuda/deepseek/latent.h"

namespace draftline::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kTileKeys = 16;

struct IndexArguments {
  Indexer indexer;
  const Row* rows;
  int first_row;  // of the chunk
  ActivationsView queries;
  const float* weights;
  float* scores;  // [row of the chunk][most_keys]
  int32_t* chosen;
};

// NaN for any input that is not finite.
__device__ __forceinline__ float relu(float x) { return isfinite(x) ? fmaxf(x, 0) : NAN; }

// Keys are the MMA's 16-wide operand, straight from global memory, and heads the 8-wide
// one. Of each 32 dimensions, lane (g, t) has 8t to 8t + 7 of keys g and g + 8 and of head g.
template <int D>
__global__ void __launch_bounds__(kScoreWarps* kWarp) index_scores_kernel(IndexArguments a) {
  constexpr int kSteps = D / 32;
  extern __shared__ uint4 queries[];  // [tile of 8 heads][step][lane], then the heads' weights
  griddepcontrol_launch_dependents();
  const Indexer& indexer = a.indexer;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int row = a.first_row + blockIdx.y, head_tiles = ceil_div(indexer.heads, 8);
  const Row own = a.rows[row];
  const int keys = indexer.excludes(own.position) ? indexer.candidates(own.position) : 0;
  const int block_first = blockIdx.x * kScoreWarps * kTileKeys;
  if (block_first >= keys) {
    if (blockIdx.x == 0) griddepcontrol_wait();
    return;
  }
  const auto find = [&](int key) {
    return reinterpret_cast<const uint4*>(indexer.keys.rows.row(own.pages, min(key, keys - 1))) + t;
  };
  int first = block_first + warp * kTileKeys;
  const uint4 *top = find(first + g), *bottom = find(first + g + 8);
  prefetch_l2(top + t * (kSteps - 1)), prefetch_l2(bottom + t * (kSteps - 1));
  griddepcontrol_wait();

  auto* weights = reinterpret_cast<float*>(queries + head_tiles * kSteps * kWarp);
#pragma unroll 4
  for (int part = warp; part < head_tiles * kSteps; part += kScoreWarps) {
    const int head = min(part / kSteps * 8 + g, indexer.heads - 1);  // padding has no weight
    const int run = a.queries.offset(row, head * D + part % kSteps * 32 + 8 * t);
    const auto pair = [&](int i) { return a.queries.pair_of_run(run, i); };
    queries[part * kWarp + lane] = {pair(0), pair(1), pair(2), pair(3)};
  }
  for (int head = threadIdx.x; head < 8 * head_tiles; head += blockDim.x) {
    weights[head] = head < indexer.heads ? a.weights[row * indexer.heads + head] : 0;
  }
  __syncthreads();

  float* scores = a.scores + size_t{blockIdx.y} * indexer.most_keys;
  const int stride = gridDim.x * kScoreWarps * kTileKeys;
#pragma unroll 1
  for (; first < keys; first += stride) {
    uint4 upper[kSteps], lower[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) upper[i] = top[4 * i], lower[i] = bottom[4 * i];
    top = find(first + stride + g), bottom = find(first + stride + g + 8);
    float sums[2] = {};
#pragma unroll 2
    for (int head_tile = 0; head_tile < head_tiles; ++head_tile) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 query = queries[(head_tile * kSteps + i) * kWarp + lane];
        mma_m16n8k16(dots, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, query.x, query.y);
        mma_m16n8k16(dots, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, query.z, query.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i / 2] = fmaf(weights[8 * head_tile + 2 * t + i % 2], relu(dots[i]), sums[i / 2]);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float score = warp_reduce<4>(sums[h], Sum{});
      if (t == 0 && first + g + 8 * h < keys) scores[first + g + 8 * h] = score;
    }
  }
}

// A block takes a row. Each warp has a range of the keys, and lists its selected ones in order.
__global__ void __launch_bounds__(kSelectThreads) index_top_k_kernel(IndexArguments a) {
  __shared__ int counts[kWarp];
  griddepcontrol_launch_dependents();
  const Indexer& indexer = a.indexer;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = a.first_row + blockIdx.x;
  const int position = a.rows[row].position;
  griddepcontrol_wait();
  if (!indexer.excludes(position)) return;

  const int keys = indexer.candidates(position);
  const int warp_keys = ceil_div(keys, kSelectThreads) * kWarp;
  const int begin = warp * warp_keys, end = min(begin + warp_keys, keys);
  const float* scores = a.scores + size_t{blockIdx.x} * indexer.most_keys;
  const auto each = [&](auto visit) {
    for (int key = begin + lane; key < end; key += kWarp) visit(rank_of(scores[key], key));
  };
  bool finite = true;
  each([&](Rank rank) { finite &= isfinite(score_of(rank)); });
  if (!__syncthreads_and(finite)) {
    if (threadIdx.x == 0) a.chosen[row * indexer.top_k] = kNoSelection;
    return;
  }
  const Rank least = radix_select(each, [](Rank) { return 1U; }, indexer.top_k);

  int count = 0;
  each([&](Rank rank) { count += rank >= least; });
  count = warp_reduce(count, Sum{});
  if (lane == 0) counts[warp] = count;
  __syncthreads();
  int32_t* next =
      a.chosen + row * indexer.top_k + warp_reduce(lane < warp ? counts[lane] : 0, Sum{});
  for (int first = begin; first < end; first += kWarp) {
    const int key = first + lane;
    const bool in = key < end && rank_of(scores[key], key) >= least;
    const unsigned votes = __ballot_sync(kAllLanes, in);
    if (in) next[__popc(votes & ((1U << lane) - 1))] = key;
    next += __popc(votes);
  }
}

}  // namespace

void CudaLatentOps::select_top_k(const Indexer& indexer, const ForwardBatch& batch,
                                 const LatentQueries& q) {
  const int chunk_rows = std::min(batch.row_count, kChunkRows), size = indexer.keys.size();
  auto* scores =
      reinterpret_cast<float*>(stream_.workspace(sizeof(float) * chunk_rows * indexer.most_keys));
  IndexArguments a{indexer,         batch.rows, 0,       view_of(*q.index_heads),
                   q.index_weights, scores,     q.chosen};
  const size_t shared = round_up(indexer.heads, 8) * (size * sizeof(half) + sizeof(float));
  const int blocks = ceil_div(2 * stream_.device().multiProcessorCount, chunk_rows);
  for (; a.first_row < batch.row_count; a.first_row += chunk_rows) {
    const int rows = std::min(chunk_rows, batch.row_count - a.first_row);
    LatentHeadSizes::dispatch(size, [&](auto known) {
      stream_.launch(index_scores_kernel<known.value>,
                     {dim3(blocks, rows), kScoreWarps * kWarp, shared}, a);
    });
    stream_.launch(index_top_k_kernel, {dim3(rows), kSelectThreads}, a);
  }
}

}  // namespace draftline::cuda
