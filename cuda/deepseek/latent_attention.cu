// FlashAttention over latent rows, each of which is both key and value for every head.
//
// Rows select different keys, so a block's queries are the heads of one row. The row's list of keys
// is cut into stages, and stage i belongs to split i % 8. A second kernel merges the splits with
// the attention sink, and applies the inverse RoPE to the result.
#include <algorithm>

#include "cuda/attention/online_softmax.cuh"
#include "cuda/common/head_size.h"
#include "cuda/common/layout.h"
#include "cuda/common/row_scale.cuh"
#include "cuda/deepseek/latent.h"

namespace draftline::cuda {
namespace {

constexpr int kSplits = 8;
constexpr int kStages = 4;
constexpr int kMergeWarps = 4;

template <int D>
struct SharedMemory {
  using T = Tiling<D>;
  uint4 stages[kStages][T::kKeys * D / 8];
  float4 exchange[T::kWarps][T::kKeys / 8][kWarp];  // for OnlineSoftmax::sum_parts
  const uint4* keys[T::kThreads];                   // of a round's stages; null past the last
};

struct AttendArguments {
  LatentLayer layer;
  ForwardBatch batch;
  int first_row;  // of the chunk
  ActivationsView queries;
  const int32_t* chosen;
  half* partials;  // [row of the chunk][head][split][D], as OnlineSoftmax::store leaves them
  float* lses;     // [row of the chunk][head][split]
  ActivationsView out;
};

__device__ __forceinline__ bool selection_failed(const KeyList& list) {
  return list.chosen && list.chosen[0] == kNoSelection;
}

template <int D>
__global__ void __launch_bounds__(Tiling<D>::kThreads)
    attend_latent_kernel(const __grid_constant__ AttendArguments a) {
  using T = Tiling<D>;
  constexpr int kThreadsPerKey = T::kThreads / T::kKeys;  // also the stages in a round
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<SharedMemory<D>*>(memory);
  griddepcontrol_launch_dependents();
  const LatentLayer& layer = a.layer;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int split = blockIdx.x, row = a.first_row + blockIdx.z;
  const KeyList list = layer.keys_of(a.batch, row, a.chosen);
  const int stages = (ceil_div(list.count, T::kKeys) + kSplits - 1 - split) / kSplits;
  if (stages == 0) return;  // the first split always has one, and does the PDL wait
  const auto first_key = [&](int stage) { return (stage * kSplits + split) * T::kKeys; };
  const auto own_key = [&](int round) {
    return first_key(round + threadIdx.x / T::kKeys) + static_cast<int>(threadIdx.x % T::kKeys);
  };
  // The previous kernel may still be writing the keys, but a prefetch into L2 is always safe.
  if (blockIdx.y == 0 && own_key(0) < (list.chosen ? list.recent : list.count)) {
    const std::byte* key = layer.key(list, own_key(0));
#pragma unroll
    for (int at = 0; at < 2 * D; at += 64) prefetch_l2(key + at);
  }
  griddepcontrol_wait();
  if (selection_failed(list)) return;

  const int first_column = warp % T::kParts * T::kPartSize;
  const int first_head = blockIdx.y * T::kQueries + warp / T::kParts * 16;
  const bool active = first_head < layer.heads;
  OnlineSoftmax<D> softmax;
  softmax.reset();
  softmax.first_chunk = first_column / 8;
  softmax.first_key[0] = softmax.first_key[1] = 0;
  softmax.last_key[0] = softmax.last_key[1] = list.count - 1;
#pragma unroll
  for (int k = 0; k < T::kPartSize / 16; ++k) {
    const auto pair = [&](int h, int offset) {
      const int head = min(first_head + lane / 4 + 8 * h, layer.heads - 1);
      return *reinterpret_cast<const uint32_t*>(
          a.queries.at(row, head * D + first_column + 16 * k + lane % 4 * 2 + offset));
    };
    softmax.q[k] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
  }

  // Finding a key takes two dependent loads, so each thread finds one for a whole round of stages.
#pragma unroll 1
  for (int round = 0; round < stages; round += kThreadsPerKey) {
    const int count = min(stages - round, kThreadsPerKey), index = own_key(round);
    const std::byte* found = index < list.count ? layer.key(list, index) : nullptr;
    __syncthreads();
    shared.keys[threadIdx.x] = reinterpret_cast<const uint4*>(found);
    __syncthreads();

    const auto request = [&](int stage) {
      if (stage < count) {
        const int slot = threadIdx.x / kThreadsPerKey;
        const uint4* key = shared.keys[stage * T::kKeys + slot];
        const uint4* source = key ? key : shared.keys[0];
#pragma unroll
        for (int i = 0; i < D / 8 / kThreadsPerKey; ++i) {
          const int chunk = i * kThreadsPerKey + threadIdx.x % kThreadsPerKey;
          cp_async_zfill(shared_address(shared.stages[stage % kStages]) + swizzled<D>(slot, chunk),
                         source + chunk, key ? 16 : 0);
        }
      }
      cp_async_commit_group();
    };
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) request(stage);
#pragma unroll 1
    for (int stage = 0; stage < count; ++stage) {
      cp_async_wait_group<kStages - 2>();
      __syncthreads();
      request(stage + kStages - 1);
      const uint32_t rows = shared_address(shared.stages[stage % kStages]);
      typename OnlineSoftmax<D>::Scores scores = {};
      if (active) softmax.multiply_keys(rows, scores);
      if constexpr (T::kParts > 1) softmax.sum_parts(shared.exchange, scores);
      if (!active) continue;
      softmax.update(scores, first_key(round + stage), kLog2E * rsqrtf(D));
      softmax.multiply_values(rows, scores);
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int head = first_head + lane / 4 + 8 * h;
    const size_t part = (size_t{blockIdx.z} * layer.heads + head) * kSplits + split;
    softmax.store(h, head < layer.heads, a.lses + part, a.partials + part * D);
  }
}

// A warp merges one part of one head of one row, two pairs to a lane.
template <int D>
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_latent_kernel(const __grid_constant__ AttendArguments a) {
  using T = Tiling<D>;
  griddepcontrol_launch_dependents();
  const LatentLayer& layer = a.layer;
  const int lane = threadIdx.x % kWarp, part = blockIdx.x * kMergeWarps + threadIdx.x / kWarp;
  const int head = part / T::kParts, row = a.first_row + blockIdx.y;
  if (head >= layer.heads) return;
  const KeyList list = layer.keys_of(a.batch, row, a.chosen);
  const int count = min(ceil_div(list.count, T::kKeys), kSplits);
  const int stored = part % T::kParts * T::kPartSize + 4 * lane % T::kPartSize;
  const int column = OnlineSoftmax<D>::column_of(stored);
  const int position = a.batch.rows[row].position;
  const RopePair low(layer.rope, D, column, -position), high(layer.rope, D, column + 8, -position);
  float lse = lane == kSplits ? layer.sinks[head] * kLog2E : -INFINITY;
  griddepcontrol_wait();

  const size_t first_part = (size_t{blockIdx.y} * layer.heads + head) * kSplits;
  if (lane < count) lse = a.lses[first_part + lane];
  if (selection_failed(list)) lse = NAN;
  uint2 partials[kSplits];
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    partials[i] = i < count
                      ? *reinterpret_cast<const uint2*>(a.partials + (first_part + i) * D + stored)
                      : uint2{};
  }
  const float weight = ex2_approx(lse - warp_reduce(lse, Max{}));
  float4 sum = merge_splits(partials, weight / warp_reduce(weight, Sum{}));
  if (4 * lane >= D) return;
  low.apply(sum.x, sum.y);
  high.apply(sum.z, sum.w);
  *reinterpret_cast<uint32_t*>(a.out.at(row, head * D + column)) = pack_fp16(sum.x, sum.y);
  *reinterpret_cast<uint32_t*>(a.out.at(row, head * D + column + 8)) = pack_fp16(sum.z, sum.w);
  if (part + lane == 0) a.out.bounds[row] = kUnscaled;
}

}  // namespace

size_t CudaLatentOps::workspace_bytes(const LatentLayer& layer) {
  const size_t attention = (layer.size() * sizeof(half) + sizeof(float)) * layer.heads * kSplits;
  return kChunkRows * std::max(attention, sizeof(float) * layer.indexer.most_keys);
}

void CudaLatentOps::attend(const LatentLayer& layer, const ForwardBatch& batch,
                           const LatentQueries& q, Activations& out) {
  const int chunk_rows = std::min(batch.row_count, kChunkRows);
  const size_t parts = static_cast<size_t>(chunk_rows) * layer.heads * kSplits;
  const size_t partial_bytes = parts * layer.size() * sizeof(half);
  std::byte* workspace = stream_.workspace(partial_bytes + parts * sizeof(float));
  AttendArguments a{layer,
                    batch,
                    0,
                    view_of(*q.heads),
                    q.chosen,
                    reinterpret_cast<half*>(workspace),
                    reinterpret_cast<float*>(workspace + partial_bytes),
                    view_of(out)};
  LatentHeadSizes::dispatch(layer.size(), [&](auto size) {
    using T = Tiling<size.value>;
    for (; a.first_row < batch.row_count; a.first_row += chunk_rows) {
      const int rows = std::min(chunk_rows, batch.row_count - a.first_row);
      const dim3 grid(kSplits, ceil_div(layer.heads, T::kQueries), rows);
      stream_.launch(attend_latent_kernel<size.value>,
                     {grid, T::kThreads, sizeof(SharedMemory<size.value>)}, a);
      stream_.launch(
          merge_latent_kernel<size.value>,
          {dim3(ceil_div(layer.heads * T::kParts, kMergeWarps), rows), kMergeWarps * kWarp}, a);
    }
  });
}

}  // namespace draftline::cuda
