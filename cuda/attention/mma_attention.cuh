// FlashAttention with mma.sync, for every GPU and head size. All warps copy, and all multiply.
#pragma once

#include "cuda/attention/query_tile.cuh"

namespace draftline::cuda {

inline constexpr int kMmaAttentionStages = 3;

// Without the 1, the compiler saves registers for more blocks than shared memory has room for.
template <int Size, int D = kPadded<Size>>
__global__ void __launch_bounds__(Tiling<D>::kThreads, 1)
    mma_attention_kernel(const __grid_constant__ AttentionArguments a) {
  using T = Tiling<D>;
  constexpr int kStages = kMmaAttentionStages, kRowChunks = D / 8;
  extern __shared__ uint4 stages[];
  griddepcontrol_launch_dependents();
  const QueryTile tile(a, T::kQueries);
  if (!tile.has(tile.first_page())) return;  // some other block has a page, and does the PDL wait

  // A stage is known by its first key.
  const auto next_stage = [&](unsigned key) -> unsigned {
    const bool ends_page = T::kParts == 1 || (key + T::kKeys) % kPageSize == 0;
    return ends_page ? tile.next_page(key / kPageSize) * kPageSize : key + T::kKeys;
  };
  struct Source {
    unsigned key;
    const std::byte* page;
  };
  const auto find = [&](unsigned key) {
    return Source{key, tile.find(a.attention, key / kPageSize)};
  };
  const auto first_chunk = [](Source source) {
    const unsigned slot = T::kParts == 1 ? 0 : source.key % kPageSize;
    return QueryTile::keys_in(source.page, Size) + slot * (Size / 8);
  };
  // From a stage's first 16-byte chunk to another, in the page.
  const auto in_page = [](unsigned chunk) {
    const unsigned row = chunk / kRowChunks, slot = row / T::kKeys * kPageSize + row % T::kKeys;
    return slot * (Size / 8) +
           (Size == D ? chunk % kRowChunks : min(chunk % kRowChunks, Size / 8 - 1));
  };

  // The previous kernel may still be writing the cache, but a prefetch into L2 is always safe.
  Source upcoming[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    upcoming[i] = find(i == 0 ? tile.first_page() * kPageSize : next_stage(upcoming[i - 1].key));
    for (int chunk = 4 * threadIdx.x; upcoming[i].page && chunk < T::kStageBytes / 16;
         chunk += 4 * T::kThreads) {
      prefetch_l2(first_chunk(upcoming[i]) + in_page(chunk));
    }
  }
  const int warp = threadIdx.x / kWarp, first_query = tile.begin + warp / T::kParts * 16;
  const bool active = first_query < tile.end;
  WarpQueries<Size> queries(a, tile, first_query, warp % T::kParts * T::kPartSize);
  griddepcontrol_wait();

  typename WarpQueries<Size>::Floats floats = {};
  if (active) queries.load(a, floats);
  const uint32_t base = uniform_shared_address(stages);
  const auto request = [&](int stage, Source source) {
    if (source.page) {
      const uint4* first = first_chunk(source);
#pragma unroll
      for (int i = 0; i < T::kStageBytes / 16 / T::kThreads; ++i) {
        const int chunk = threadIdx.x % T::kThreads + i * T::kThreads, row = chunk / kRowChunks;
        cp_async_zfill(base + stage * T::kStageBytes + swizzled<D>(row, chunk % kRowChunks),
                       first + in_page(chunk),
                       tile.sees(source.key + row % T::kKeys) && chunk % kRowChunks < Size / 8);
      }
    }
    cp_async_commit_group();
  };
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) request(i, upcoming[i]);
  queries.round_to_fp16(floats);

  Source ahead = upcoming[kStages - 1];
  unsigned stage = 0;
  for (int page = tile.first_page(); tile.has(page); page = tile.next_page(page)) {
#pragma unroll 1
    for (int first = 0; first < kPageSize;
         first += T::kKeys, stage = stage + 1 < kStages ? stage + 1 : 0) {
      cp_async_wait_group<kStages - 2>();
      __syncthreads();
      request(stage > 0 ? stage - 1 : kStages - 1, ahead);
      ahead = find(next_stage(ahead.key));
      const int offset = stage * T::kStageBytes;
      typename OnlineSoftmax<D>::Scores scores = {};
      if (T::kParts == 1 && !active) continue;
      if (active) queries.multiply_keys(base + offset, scores);
      if constexpr (T::kParts > 1) queries.sum_parts(stages + offset / 16, scores);
      if (!active) continue;
      queries.update(scores, page * kPageSize + first, a.scale);
      queries.multiply_values(base + offset + T::kStageBytes / 2, scores);
    }
    if (!active || !tile.ends_split(page)) continue;
    queries.finish_split(a, page);
    if (!tile.has(tile.next_page(page))) return;
    queries.reset();
  }
}

}  // namespace draftline::cuda
