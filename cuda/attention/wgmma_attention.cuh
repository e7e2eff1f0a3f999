// FlashAttention with wgmma, for prefill on sm_90a with fp16 heads of 64 or 128. A producer warp
// copies pages for two warpgroups of 64 queries each. They drift apart, so that one's softmax
// overlaps the other's MMAs. The MMAs and their order are those of mma_attention.cuh, so the bits
// are too.
#pragma once

#include "cuda/attention/query_tile.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/wgmma.cuh"

namespace draftline::cuda {

// A stage is [keys, values][run of 64 dimensions][slot][128 bytes], in wgmma's 128-byte swizzle.
template <int D>
struct WgmmaAttention {
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumerWarps + 1) * kWarp;
  static constexpr int kQueries = 16 * kConsumerWarps;
  static constexpr int kStages = 4;
  static constexpr int kSwizzleBytes = 1024;  // 8 slots; also the alignment that stages need
  static constexpr int kRunBytes = kPageSize * 128;
  static constexpr int kStageBytes = Tiling<D>::kStageBytes;
  static constexpr int kQueriesOffset = kSwizzleBytes + kStages * kStageBytes;
  static constexpr int kSharedBytes = kQueriesOffset + kQueries * D * sizeof(half);
  static_assert(D == 64 || D == 128);

  __device__ __forceinline__ static void produce(const AttentionArguments& a, const QueryTile& tile,
                                                 const Pipeline& pipeline) {
    constexpr int kRowChunks = D / 8, kRowsAtOnce = kWarp / kRowChunks;
    const int lane = threadIdx.x % kWarp, chunk = lane % kRowChunks;
    int page = tile.first_page();
    const std::byte* next = tile.find(a.attention, page);
    griddepcontrol_wait();
    PipelineState at;
#pragma unroll 1
    for (int count = 0; tile.has(page); ++count, at.advance(kStages)) {
      const uint4* keys =
          reinterpret_cast<const uint4*>(next + CachePage{D, KvType::F16}.head(blockIdx.y)) + lane;
      const int first_key = page * kPageSize;
      page = tile.next_page(page);
      next = tile.find(a.attention, page);
      if (count >= kStages) pipeline.wait_empty(at);
      const int start = kSwizzleBytes + at.stage * kStageBytes + chunk / 8 * kRunBytes;
#pragma unroll
      for (int i = 0; i < kPageSize / kRowsAtOnce; ++i) {
        const int slot = i * kRowsAtOnce + lane / kRowChunks;
        const int to = start + slot * 128 + 16 * (chunk % 8 ^ slot % 8);
        const int bytes = tile.sees(first_key + slot) ? 16 : 0;
        pipeline.gather(to, keys + i * kWarp, bytes);
        pipeline.gather(to + kStageBytes / 2, keys + i * kWarp + kPageSize * kRowChunks, bytes);
      }
      pipeline.commit_rows(at.stage);
    }
    Pipeline::finish();
  }

  __device__ __forceinline__ static void consume(const AttentionArguments& a, const QueryTile& tile,
                                                 const Pipeline& pipeline, std::byte* shared) {
    const uint32_t stages = uniform_shared_address(shared) + kSwizzleBytes;
    WarpQueries<D> queries(a, tile, tile.begin + threadIdx.x / kWarp * 16, 0);
    griddepcontrol_wait();
    typename WarpQueries<D>::Floats floats;
    queries.load(a, floats);
    queries.round_to_fp16(floats);
    // The queries are read back for each page. If they stay in registers, ptxas 13.0 may treat them
    // as dead after the wgmma that reads them, and overwrite them.
    uint4* parked = reinterpret_cast<uint4*>(shared + kQueriesOffset) + threadIdx.x;
#pragma unroll
    for (int k = 0; k < D / 16; ++k) parked[k * kConsumerWarps * kWarp] = queries.q[k];

    PipelineState at;
#pragma unroll 1
    for (int page = tile.first_page(); tile.has(page);
         page = tile.next_page(page), at.advance(kStages)) {
      const uint32_t keys = stages + at.stage * kStageBytes, values = keys + kStageBytes / 2;
      typename OnlineSoftmax<D>::Scores scores = {};
#pragma unroll
      for (int k = 0; k < D / 16; ++k) queries.q[k] = parked[k * kConsumerWarps * kWarp];
      pipeline.wait_rows(at);
      fence_proxy_async();
      pin_registers(scores);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < D / 16; ++k) {
        const uint32_t first = keys + k / 4 * kRunBytes + k % 4 * 32;
        wgmma_mma_async(scores, queries.q[k], wgmma_descriptor(first, 16, kSwizzleBytes));
      }
      wgmma_commit_group();
      wgmma_wait(scores);

      queries.update(scores, page * kPageSize, a.scale);
      uint4 probabilities[kPageSize / 16];
#pragma unroll
      for (int k = 0; k < kPageSize / 16; ++k) probabilities[k] = queries.fragment(scores, k);
      pin_registers(queries.output);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kPageSize / 16; ++k) {
        const uint32_t first = values + 2 * k * kSwizzleBytes;
        wgmma_mma_async<true>(queries.output, probabilities[k],
                              wgmma_descriptor(first, kRunBytes, kSwizzleBytes));
      }
      wgmma_commit_group();
      wgmma_wait(queries.output);
      pipeline.release(at.stage);
      if (!tile.ends_split(page)) continue;
      queries.finish_split(a, page);
      queries.reset();
    }
  }
};

template <int D>
__global__ void __launch_bounds__(WgmmaAttention<D>::kThreads, 1)
    wgmma_attention_kernel(const __grid_constant__ AttentionArguments a) {
  if constexpr (kHasWgmma) {
    using Kernel = WgmmaAttention<D>;
    extern __shared__ __align__(1024) std::byte aligned_shared[];
    griddepcontrol_launch_dependents();
    const QueryTile tile(a, Kernel::kQueries);
    if (!tile.has(tile.first_page())) return;  // some other block has a page, and does the PDL wait
    const int warp = threadIdx.x / kWarp;
    const int consumers = round_up(ceil_div(tile.end - tile.begin, 16), kWarpgroupWarps);
    const Pipeline pipeline(aligned_shared, false);
    pipeline.init(warp, consumers, Kernel::kStages, 1);
    if (warp == Kernel::kConsumerWarps) {
      Kernel::produce(a, tile, pipeline);
    } else if (warp < consumers) {
      Kernel::consume(a, tile, pipeline, aligned_shared);
    }
  }
}

}  // namespace draftline::cuda
