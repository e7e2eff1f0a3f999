// FlashAttention with mma.sync, for every GPU and head size. All warps copy, and all multiply.
#pragma once

#include "cuda/attention/stages.cuh"

namespace draftline::cuda {

// Without the 1, the compiler saves registers for more blocks than shared memory has room for.
template <int Size, KvType Type, int D = kPadded<Size>>
__global__ void __launch_bounds__(Tiling<D>::kThreads, 1)
    mma_attention_kernel(const __grid_constant__ AttentionArguments a) {
  using T = Tiling<D>;
  constexpr int kSources = 2 + Stages<Size, Type>::kLookahead;
  extern __shared__ uint4 shared_stages[];
  griddepcontrol_launch_dependents();
  const QueryTile tile(a, T::kQueries);
  if (!tile.has(tile.first_page())) return;  // some other block has a page, and does the PDL wait

  const auto find = [&](unsigned key) {
    return StageSource{key, tile.find(a.attention, key / kPageSize)};
  };
  const auto after = [&](StageSource source) {
    const bool ends_page = T::kParts == 1 || (source.key + T::kKeys) % kPageSize == 0;
    return find(ends_page ? tile.next_page(source.key / kPageSize) * kPageSize
                          : source.key + T::kKeys);
  };

  // The previous kernel may still be writing the cache, but a prefetch into L2 is always safe.
  StageSource sources[kSources];
#pragma unroll
  for (int i = 0; i < kSources; ++i) {
    sources[i] = i == 0 ? find(tile.first_page() * kPageSize) : after(sources[i - 1]);
    if (i < 3) Stages<Size, Type>::prefetch(sources[i]);
  }
  const int warp = threadIdx.x / kWarp, first_query = tile.begin + warp / T::kParts * 16;
  const bool active = first_query < tile.end;
  WarpQueries<Size> queries(a, tile, first_query, warp % T::kParts * T::kPartSize);
  griddepcontrol_wait();

  typename WarpQueries<Size>::Floats floats = {};
  if (active) queries.load(a, floats);
  const uint32_t base = uniform_shared_address(shared_stages);
  Stages<Size, Type> stages(tile, shared_stages);
  stages.start(sources[0], sources[1], [&] {
    if (Type == KvType::Q8 && active) queries.rotate(floats);
    queries.round_to_fp16(floats);
  });

  for (int page = tile.first_page(); tile.has(page); page = tile.next_page(page)) {
#pragma unroll 1
    for (int first = 0; first < kPageSize; first += T::kKeys, stages.prepare_next()) {
      const int offset = stages.acquire(sources + 2);
#pragma unroll
      for (int i = 2; i < kSources; ++i)
        sources[i] = i + 1 < kSources ? sources[i + 1] : after(sources[i]);
      typename OnlineSoftmax<D>::Scores scores = {};
      if (T::kParts == 1 && !active) continue;
      if (active) queries.multiply_keys(base + offset, scores);
      if constexpr (T::kParts > 1) queries.sum_parts(shared_stages + offset / 16, scores);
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
