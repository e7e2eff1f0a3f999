// Latent attention on tensor cores.
//
// Rows choose different keys, so a block's queries are heads of one row, and no row's arithmetic
// meets another's. A row's list of keys is cut into stages, which are dealt in turn to eight
// splits; a second kernel merges the splits with the sink and rotates the result back. A staged row
// serves as key and as value.
#include <algorithm>

#include "cuda/attention/online_softmax.cuh"
#include "cuda/common/head_size.cuh"
#include "cuda/common/layout.h"
#include "cuda/deepseek/latent.h"

namespace draftline::cuda {
namespace {

constexpr int kSplits = 8;
constexpr int kStages = 4;
constexpr int kMergeWarps = 4;
constexpr float kLog2E = 1.44269504F;

template <int D>
struct SharedMemory {
  using T = Tiling<D>;
  uint4 ring[kStages][T::kKeys * D / 8];
  float4 exchange[T::kWarps][T::kKeys / 8][kWarp];  // for RunningSoftmax::join
  const uint4* keys[T::kThreads];                   // of a round's stages; null past the last
};

struct AttendArguments {
  LatentLayer layer;
  ForwardBatch batch;
  int first_row;  // of the batch
  RowsView queries;
  const int32_t* chosen;
  half* means;      // [row of the batch][head][split][D], as RunningSoftmax::store leaves them
  float* log_sums;  // [row of the batch][head][split]
  RowsView out;
};

template <int D>
__global__ void __launch_bounds__(Tiling<D>::kThreads)
    attend_latent_kernel(const __grid_constant__ AttendArguments a) {
  using T = Tiling<D>;
  constexpr int kSharers = T::kThreads / T::kKeys;  // threads that copy a key; stages in a round
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<SharedMemory<D>*>(memory);
  release_next();
  const LatentLayer& layer = a.layer;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int split = blockIdx.x, row = a.first_row + blockIdx.z;
  const KeyList list = layer.keys_of(a.batch, row, a.chosen);
  const int stages = (ceil_div(list.count, T::kKeys) + kSplits - 1 - split) / kSplits;
  if (stages == 0) return;  // the first split always has one, and awaits the previous kernel
  const auto first_key = [&](int stage) { return (stage * kSplits + split) * T::kKeys; };
  const auto own_key = [&](int round) {
    return first_key(round + threadIdx.x / T::kKeys) + static_cast<int>(threadIdx.x % T::kKeys);
  };
  // Rows may still be being written, but asking L2 for them is always safe.
  if (blockIdx.y == 0 && own_key(0) < (list.chosen ? list.recent : list.count)) {
    const std::byte* key = layer.key(list, own_key(0));
#pragma unroll
    for (int at = 0; at < 2 * D; at += 64) prefetch_l2(key + at);
  }
  await_previous();

  const int first_column = warp % T::kSlices * T::kSlice;
  const int first_head = blockIdx.y * T::kQueries + warp / T::kSlices * 16;
  const bool active = first_head < layer.heads;
  RunningSoftmax<D> softmax;
  softmax.first_chunk = first_column / 8;
  softmax.first_key[0] = softmax.first_key[1] = 0;
  softmax.last_key[0] = softmax.last_key[1] = list.count - 1;
#pragma unroll
  for (int k = 0; k < T::kSlice / 16; ++k) {
    const auto pair = [&](int h, int offset) {
      const int head = min(first_head + lane / 4 + 8 * h, layer.heads - 1);
      return *reinterpret_cast<const uint32_t*>(
          a.queries.at(row, head * D + first_column + 16 * k + lane % 4 * 2 + offset));
    };
    softmax.q[k] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
  }

  // Finding a key takes two dependent loads, so each thread finds one for a whole round of stages.
#pragma unroll 1
  for (int round = 0; round < stages; round += kSharers) {
    const int count = min(stages - round, kSharers), index = own_key(round);
    const std::byte* found = index < list.count ? layer.key(list, index) : nullptr;
    __syncthreads();
    shared.keys[threadIdx.x] = reinterpret_cast<const uint4*>(found);
    __syncthreads();

    const auto request = [&](int stage) {
      if (stage < count) {
        const int slot = threadIdx.x / kSharers;
        const uint4* key = shared.keys[stage * T::kKeys + slot];
        const uint4* source = key ? key : shared.keys[0];
#pragma unroll
        for (int i = 0; i < D / 8 / kSharers; ++i) {
          const int chunk = i * kSharers + threadIdx.x % kSharers;
          copy_async_or_zero(shared_address(shared.ring[stage % kStages]) + staged<D>(slot, chunk),
                             source + chunk, key != nullptr);
        }
      }
      commit_copies();
    };
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) request(stage);
#pragma unroll 1
    for (int stage = 0; stage < count; ++stage) {
      await_copies<kStages - 2>();
      __syncthreads();
      request(stage + kStages - 1);
      const uint32_t rows = shared_address(shared.ring[stage % kStages]);
      typename RunningSoftmax<D>::Scores scores = {};
      if (active) softmax.score(rows, scores);
      if constexpr (T::kSlices > 1) softmax.join(shared.exchange, scores);
      // add() looks for the values one stage of keys further on.
      if (active) {
        softmax.add(rows - sizeof shared.ring[0], scores, first_key(round + stage),
                    kLog2E * rsqrtf(D));
      }
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int head = first_head + lane / 4 + 8 * h;
    const size_t part = (size_t{blockIdx.z} * layer.heads + head) * kSplits + split;
    softmax.store(h, head < layer.heads, a.log_sums + part, a.means + part * D);
  }
}

// A warp merges one slice of one head of one row, two pairs to a lane.
template <int D>
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_latent_kernel(const __grid_constant__ AttendArguments a) {
  using T = Tiling<D>;
  release_next();
  const LatentLayer& layer = a.layer;
  const int lane = threadIdx.x % kWarp, slice = blockIdx.x * kMergeWarps + threadIdx.x / kWarp;
  const int head = slice / T::kSlices, row = a.first_row + blockIdx.y;
  if (head >= layer.heads) return;
  const int count = min(ceil_div(layer.keys_of(a.batch, row, a.chosen).count, T::kKeys), kSplits);
  const int stored = slice % T::kSlices * T::kSlice + 4 * lane % T::kSlice;
  const int column = stored / 32 * 32 + lane % 2 * 16 + lane % 8 / 2 * 2;  // and 8 further on
  const int position = a.batch.rows[row].position;
  const RopePair low(layer.rope, D, column, -position), high(layer.rope, D, column + 8, -position);
  float log_sum = lane == kSplits ? layer.sinks[head] * kLog2E : -INFINITY;
  await_previous();

  const size_t first_part = (size_t{blockIdx.y} * layer.heads + head) * kSplits;
  if (lane < count) log_sum = a.log_sums[first_part + lane];
  uint2 means[kSplits];
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    means[i] = i < count ? *reinterpret_cast<const uint2*>(a.means + (first_part + i) * D + stored)
                         : uint2{};
  }
  float share = fast_exp2(log_sum - reduce_lanes(log_sum, Max{}));
  share /= reduce_lanes(share, Sum{});
  float4 sum{};
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    const float weight = __shfl_sync(kAllLanes, share, i);
    const float2 first = __half22float2(as_pair(means[i].x)),
                 second = __half22float2(as_pair(means[i].y));
    sum = {fmaf(weight, first.x, sum.x), fmaf(weight, first.y, sum.y),
           fmaf(weight, second.x, sum.z), fmaf(weight, second.y, sum.w)};
  }
  if (4 * lane >= D) return;
  low.apply(sum.x, sum.y);
  high.apply(sum.z, sum.w);
  *reinterpret_cast<uint32_t*>(a.out.at(row, head * D + column)) = saturated_pair(sum.x, sum.y);
  *reinterpret_cast<uint32_t*>(a.out.at(row, head * D + column + 8)) = saturated_pair(sum.z, sum.w);
}

}  // namespace

void CudaLatentOps::attend(const LatentLayer& layer, const ForwardBatch& batch,
                           const LatentQueries& q, Activations& out) {
  const int chunk_rows = std::min(batch.row_count, kBatchRows);
  const size_t parts = static_cast<size_t>(chunk_rows) * layer.heads * kSplits;
  const size_t mean_bytes = parts * layer.size() * sizeof(half);
  std::byte* scratch = stream_.scratch(mean_bytes + parts * sizeof(float));
  AttendArguments a{layer,
                    batch,
                    0,
                    view_of(*q.heads),
                    q.chosen,
                    reinterpret_cast<half*>(scratch),
                    reinterpret_cast<float*>(scratch + mean_bytes),
                    view_of(out)};
  with_head_size(layer.size(), [&](auto size) {
    using T = Tiling<size.value>;
    for (; a.first_row < batch.row_count; a.first_row += chunk_rows) {
      const int rows = std::min(chunk_rows, batch.row_count - a.first_row);
      const dim3 grid(kSplits, ceil_div(layer.heads, T::kQueries), rows);
      stream_.launch(attend_latent_kernel<size.value>,
                     {grid, T::kThreads, sizeof(SharedMemory<size.value>)}, a);
      stream_.launch(
          merge_latent_kernel<size.value>,
          {dim3(ceil_div(layer.heads * T::kSlices, kMergeWarps), rows), kMergeWarps * kWarp}, a);
    }
  });
}

}  // namespace draftline::cuda
