// FlashAttention with wgmma, for prefill on sm_90a with fp16 heads of 256 or 512. One warpgroup
// copies pages for two others, each of which has 64 queries by 256 dimensions. So with heads of 512
// both have the same queries, and add up their scores through shared memory.
//
// The scores of a whole page are computed at once. They are then used a few keys at a time, as
// mma_attention.cuh must, so the bits are the same.
#pragma once

#include "cuda/attention/query_tile.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/wgmma.cuh"

namespace draftline::cuda {

// A stage holds a page's keys or its values. Stages and queries are [run of 64 dimensions][slot or
// query][128 bytes], in wgmma's 128-byte swizzle.
template <int D>
struct WideAttention {
  static constexpr int kColumns = 256, kGroupThreads = kWarpgroupWarps * kWarp;
  static constexpr bool kSharesQueries = D > kColumns;
  static constexpr int kThreads = 3 * kGroupThreads;
  static constexpr int kQueries = kSharesQueries ? 64 : 128;
  static constexpr int kStages = kSharesQueries ? 2 : 4;
  static constexpr int kSwizzleBytes = 1024;  // 8 slots; also the alignment that stages need
  static constexpr int kRunBytes = kPageSize * 128, kGroupBytes = kColumns / 64 * kRunBytes;
  static constexpr int kStageBytes = D / 64 * kRunBytes;
  static constexpr int kQueriesOffset = kSwizzleBytes + kStages * kStageBytes;
  static constexpr int kExchangeOffset = kQueriesOffset + 2 * kGroupBytes;
  static_assert(D == 256 || D == 512);

  using Queries = WarpQueries<D, kColumns>;
  using PageScores = float[kPageSize / 8][4];
  using Exchange = float4[2][kPageSize / 8][kGroupThreads];
  static constexpr int kSharedBytes = kExchangeOffset + (kSharesQueries ? sizeof(Exchange) : 0);

  // Eight threads copy each slot, a run at a time.
  __device__ __forceinline__ static void produce(const AttentionArguments& a, const QueryTile& tile,
                                                 const Pipeline& pipeline) {
    constexpr int kRowChunks = D / 8, kSlotsAtOnce = kGroupThreads / 8;
    const int first_slot = threadIdx.x % kGroupThreads / 8, chunk = threadIdx.x % 8;
    const int offset = kSwizzleBytes + first_slot * 128 + 16 * (chunk ^ first_slot % 8);
    int page = tile.first_page();
    const std::byte* next = tile.find(a.attention, page);
    griddepcontrol_wait();
    PipelineState at;
#pragma unroll 1
    for (int count = 0; tile.has(page);) {
      const auto* from =
          reinterpret_cast<const uint4*>(next + CachePage{D, KvType::F16}.head(blockIdx.y)) +
          first_slot * kRowChunks + chunk;
      const int first_key = page * kPageSize + first_slot;
      page = tile.next_page(page);
      next = tile.find(a.attention, page);
#pragma unroll 1
      for (const int end = count + 2; count < end;
           ++count, at.advance(kStages), from += kPageSize * kRowChunks) {
        if (count >= kStages) pipeline.wait_empty(at);
#pragma unroll
        for (int slot = 0; slot < kPageSize; slot += kSlotsAtOnce) {
#pragma unroll
          for (int run = 0; run < D / 64; ++run) {
            pipeline.gather(offset + at.stage * kStageBytes + run * kRunBytes + slot * 128,
                            from + slot * kRowChunks + run * 8,
                            tile.sees(first_key + slot) ? 16 : 0);
          }
        }
        pipeline.commit_rows(at.stage);
      }
    }
    Pipeline::finish();
  }

  // Called by a warpgroup. Rounds its queries to fp16 in `shared`, from where wgmma reads them.
  __device__ __forceinline__ static void stage_queries(const AttentionArguments& a,
                                                       const Queries& queries, std::byte* shared) {
    const int g = threadIdx.x % kWarp / 4, row = threadIdx.x / kWarp % kWarpgroupWarps * 16 + g;
    typename Queries::Floats floats;
    queries.load(a, floats);
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int h = i % 2, chunk = i / 2;
      std::byte* run = shared + chunk / 8 * kRunBytes + (row + 8 * h) * 128;
      reinterpret_cast<uint32_t*>(run)[4 * (chunk % 8 ^ g) + threadIdx.x % 4] =
          pack_fp16(floats[h][2 * chunk], floats[h][2 * chunk + 1]);
    }
    fence_proxy_async();
    threadIdx.x < kGroupThreads ? bar_sync<1>(kWarpgroupWarps) : bar_sync<2>(kWarpgroupWarps);
  }

  // Q K^T over the warpgroup's dimensions, with a chain of MMAs for each part of 128.
  __device__ __forceinline__ static void multiply_keys(uint32_t queries, uint32_t keys,
                                                       PageScores& scores) {
    PageScores parts[2] = {};
    pin_registers(parts[0]), pin_registers(parts[1]);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      const auto descriptor = [&](uint32_t first) {
        return wgmma_descriptor(first, 16, kSwizzleBytes) + (k / 4 * kRunBytes + k % 4 * 32) / 16;
      };
      wgmma_mma_async(parts[k / 8], descriptor(queries), descriptor(keys));
    }
    wgmma_commit_group();
    wgmma_wait(parts[0]), pin_registers(parts[1]);
#pragma unroll
    for (int i = 0; i < kPageSize / 2; ++i)
      scores[i / 4][i % 4] = parts[0][i / 4][i % 4] + parts[1][i / 4][i % 4];
  }

  // Called by both warpgroups.
  __device__ __forceinline__ static void add_other_half(Exchange& exchange, PageScores& scores) {
    const int group = threadIdx.x / kGroupThreads, thread = threadIdx.x % kGroupThreads;
    bar_sync<3>(2 * kWarpgroupWarps);
#pragma unroll
    for (int n = 0; n < kPageSize / 8; ++n)
      exchange[group][n][thread] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    bar_sync<3>(2 * kWarpgroupWarps);
#pragma unroll
    for (int n = 0; n < kPageSize / 8; ++n) {
      const float4 other = exchange[group ^ 1][n][thread];
      scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z,
          scores[n][3] += other.w;
    }
  }

  __device__ __forceinline__ static void multiply_values(Queries& queries, uint32_t values,
                                                         PageScores& scores, int first_key,
                                                         float scale) {
    constexpr int kKeys = Tiling<D>::kKeys;
    auto& outputs = reinterpret_cast<float (&)[2][16][4]>(queries.output);
#pragma unroll
    for (int first = 0; first < kPageSize; first += kKeys) {
      auto& some = reinterpret_cast<typename Queries::Scores&>(scores[first / 8]);
      queries.update(some, first_key + first, scale);
      uint4 probabilities[kKeys / 16];
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) probabilities[k] = queries.fragment(some, k);
      pin_registers(queries.output);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const int k = i / 2, part = i % 2;
        wgmma_mma_async<true>(outputs[part], probabilities[k],
                              wgmma_descriptor(values, kRunBytes, kSwizzleBytes) +
                                  (2 * part * kRunBytes + (first + 16 * k) * 128) / 16);
      }
      wgmma_commit_group();
      wgmma_wait(queries.output);
    }
  }

  __device__ __forceinline__ static void consume(const AttentionArguments& a, const QueryTile& tile,
                                                 const Pipeline& pipeline, std::byte* shared) {
    const int group = threadIdx.x / kGroupThreads, half = kSharesQueries ? group : 0;
    const uint32_t base = uniform_shared_address(shared);
    const auto own_half = [&](PipelineState at) {
      pipeline.wait_rows(at);
      fence_proxy_async();
      return base + kSwizzleBytes + at.stage * kStageBytes + half * kGroupBytes;
    };
    Queries queries(a, tile, tile.begin + threadIdx.x / kWarp * 16 % kQueries, half * kColumns);
    griddepcontrol_wait();
    stage_queries(a, queries, shared + kQueriesOffset + group * kGroupBytes);

    PipelineState at;
#pragma unroll 1
    for (int page = tile.first_page(); tile.has(page); page = tile.next_page(page)) {
      PageScores scores;
      multiply_keys(base + kQueriesOffset + group * kGroupBytes, own_half(at), scores);
      pipeline.release(at.stage), at.advance(kStages);
      if constexpr (kSharesQueries)
        add_other_half(*reinterpret_cast<Exchange*>(shared + kExchangeOffset), scores);
      multiply_values(queries, own_half(at), scores, page * kPageSize, a.scale);
      pipeline.release(at.stage), at.advance(kStages);
      if (!tile.ends_split(page)) continue;
      queries.finish_split(a, page);
      queries.reset();
    }
  }
};

template <int D>
__global__ void __launch_bounds__(WideAttention<D>::kThreads, 1)
    wide_attention_kernel(const __grid_constant__ AttentionArguments a) {
  if constexpr (kHasWgmma) {
    using Kernel = WideAttention<D>;
    extern __shared__ __align__(1024) std::byte aligned_shared[];
    griddepcontrol_launch_dependents();
    const QueryTile tile(a, Kernel::kQueries);
    if (!tile.has(tile.first_page())) return;  // some other block has a page, and does the PDL wait
    const int group = threadIdx.x / Kernel::kGroupThreads;
    const int consumers = Kernel::kSharesQueries ? 2 : ceil_div(tile.end - tile.begin, 64);
    const Pipeline pipeline(aligned_shared, false, 0, kWarpgroupWarps);
    pipeline.init(threadIdx.x / kWarp, consumers * kWarpgroupWarps, Kernel::kStages,
                  kWarpgroupWarps);
    if (group == 2) {
      setmaxnreg_dec<40>();
      Kernel::produce(a, tile, pipeline);
    } else {
      setmaxnreg_inc<232>();
      if (group < consumers) Kernel::consume(a, tile, pipeline, aligned_shared);
    }
  }
}

}  // namespace draftline::cuda
