// The indexer: one kernel scores every compressed row that a row sees, and another keeps the best.
// A score is made by one warp whatever the grid, and a selection does not depend on any order.
#include <algorithm>

#include "cuda/common/head_size.cuh"
#include "cuda/common/layout.h"
#include "cuda/common/selection.cuh"
#include "cuda/deepseek/latent.h"

namespace draftline::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kTileKeys = 16;

struct IndexArguments {
  Indexer indexer;
  const Row* rows;
  int first_row;  // of the batch
  RowsView queries;
  const float* weights;
  float* scores;  // [row of the batch][most_keys]
  int32_t* chosen;
};

// Keys are the tensor cores' 16-wide operand, straight from global memory, and heads the 8-wide
// one. Of each 32 dimensions, lane (g, t) has 8t to 8t + 7 of keys g and g + 8 and of head g.
template <int D>
__global__ void __launch_bounds__(kScoreWarps* kWarp) score_kernel(IndexArguments a) {
  constexpr int kSteps = D / 32;
  extern __shared__ uint4 queries[];  // [octet of heads][step][lane], then the heads' weights
  release_next();
  const Indexer& indexer = a.indexer;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int row = a.first_row + blockIdx.y, octets = ceil_div(indexer.heads, 8);
  const Row own = a.rows[row];
  const int keys = indexer.excludes(own.position) ? indexer.candidates(own.position) : 0;
  const int block_first = blockIdx.x * kScoreWarps * kTileKeys;
  if (block_first >= keys) {
    if (blockIdx.x == 0) await_previous();
    return;
  }
  const auto find = [&](int key) {
    return reinterpret_cast<const uint4*>(indexer.keys.rows.row(own.pages, min(key, keys - 1))) + t;
  };
  int first = block_first + warp * kTileKeys;
  const uint4 *top = find(first + g), *bottom = find(first + g + 8);
  prefetch_l2(top + t * (kSteps - 1)), prefetch_l2(bottom + t * (kSteps - 1));
  await_previous();

  auto* weights = reinterpret_cast<float*>(queries + octets * kSteps * kWarp);
#pragma unroll 1
  for (int part = warp; part < octets * kSteps; part += kScoreWarps) {
    const int head = part / kSteps * 8 + g;
    copy_async_or_zero(
        shared_address(queries + part * kWarp + lane),
        a.queries.at(row, min(head, indexer.heads - 1) * D + part % kSteps * 32 + 8 * t),
        head < indexer.heads);
  }
  commit_copies();
  for (int head = threadIdx.x; head < 8 * octets; head += blockDim.x) {
    weights[head] = head < indexer.heads ? a.weights[row * indexer.heads + head] : 0;
  }
  await_copies<0>();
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
    for (int octet = 0; octet < octets; ++octet) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 query = queries[(octet * kSteps + i) * kWarp + lane];
        mma(dots, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, query.x, query.y);
        mma(dots, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, query.z, query.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i / 2] = fmaf(weights[8 * octet + 2 * t + i % 2], fmaxf(dots[i], 0), sums[i / 2]);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float score = reduce_lanes<4>(sums[h], Sum{});
      if (t == 0 && first + g + 8 * h < keys) scores[first + g + 8 * h] = score;
    }
  }
}

// A block takes a row. Each warp has a range of the keys, and lists its share of the best in order.
__global__ void __launch_bounds__(kSelectThreads) choose_kernel(IndexArguments a) {
  __shared__ int counts[kWarp];
  release_next();
  const Indexer& indexer = a.indexer;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = a.first_row + blockIdx.x;
  const int position = a.rows[row].position;
  await_previous();
  if (!indexer.excludes(position)) return;

  const int keys = indexer.candidates(position);
  const int share = ceil_div(keys, kSelectThreads) * kWarp;
  const int begin = warp * share, end = min(begin + share, keys);
  const float* scores = a.scores + size_t{blockIdx.x} * indexer.most_keys;
  const auto each = [&](auto visit) {
    for (int key = begin + lane; key < end; key += kWarp) visit(rank_of(scores[key], key));
  };
  const Rank least = select_rank(each, [](Rank) { return 1U; }, indexer.top_k);

  int count = 0;
  each([&](Rank rank) { count += rank >= least; });
  count = reduce_lanes(count, Sum{});
  if (lane == 0) counts[warp] = count;
  __syncthreads();
  int32_t* next =
      a.chosen + row * indexer.top_k + reduce_lanes(lane < warp ? counts[lane] : 0, Sum{});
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
  const int chunk_rows = std::min(batch.row_count, kBatchRows), size = indexer.keys.size();
  auto* scores =
      reinterpret_cast<float*>(stream_.scratch(sizeof(float) * chunk_rows * indexer.most_keys));
  IndexArguments a{indexer,         batch.rows, 0,       view_of(*q.index_heads),
                   q.index_weights, scores,     q.chosen};
  const size_t shared = round_up(indexer.heads, 8) * (size * sizeof(half) + sizeof(float));
  const int blocks = ceil_div(2 * stream_.device().multiProcessorCount, chunk_rows);
  for (; a.first_row < batch.row_count; a.first_row += chunk_rows) {
    const int rows = std::min(chunk_rows, batch.row_count - a.first_row);
    with_head_size(size, [&](auto known) {
      stream_.launch(score_kernel<known.value>, {dim3(blocks, rows), kScoreWarps * kWarp, shared},
                     a);
    });
    stream_.launch(choose_kernel, {dim3(rows), kSelectThreads}, a);
  }
}

}  // namespace draftline::cuda
