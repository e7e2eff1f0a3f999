// How keys and values get from the cache into shared memory for mma_attention.cuh, as fp16 stages
// in the layout of online_softmax.cuh. There is a class for each type of cache.
//
// The whole block calls start() once and then, for every stage, acquire() and prepare_next().
#pragma once

#include "cuda/attention/query_tile.cuh"

namespace draftline::cuda {

// A stage's keys. The page is null past the last stage.
struct StageSource {
  unsigned key;  // the first
  const std::byte* page;
};

// Copies a stage's entries as the cache has them, in chunks of 16 bytes.
template <int Size, KvType Type, int D = kPadded<Size>>
struct StageCopier {
  using T = Tiling<D>;
  static constexpr int kRowChunks = CachePage{D, Type}.entry_bytes() / 16;  // with padding
  static constexpr int kEntryChunks = CachePage{Size, Type}.entry_bytes() / 16;
  static constexpr int kChunks = 2 * T::kKeys * kRowChunks;

  __device__ __forceinline__ static int first_slot(StageSource source) {
    return T::kParts == 1 ? 0 : source.key % kPageSize;
  }
  __device__ __forceinline__ static const uint4* first_chunk(StageSource source) {
    return reinterpret_cast<const uint4*>(
        source.page + CachePage{Size, Type}.entry(blockIdx.y, false, first_slot(source)));
  }
  // From a stage's first chunk to another, in the page.
  __device__ __forceinline__ static unsigned in_page(unsigned chunk) {
    const unsigned row = chunk / kRowChunks, slot = row / T::kKeys * kPageSize + row % T::kKeys;
    return slot * kEntryChunks +
           (Size == D ? chunk % kRowChunks : min(chunk % kRowChunks, kEntryChunks - 1));
  }

  __device__ __forceinline__ static void prefetch(StageSource source) {
    for (int chunk = 4 * threadIdx.x; source.page && chunk < kChunks; chunk += 4 * T::kThreads) {
      prefetch_l2(first_chunk(source) + in_page(chunk));
    }
  }

  // Padding, and keys that the tile cannot see, become zeros. A chunk goes to address(row, chunk).
  template <typename Address>
  __device__ __forceinline__ static void copy(const QueryTile& tile, StageSource source,
                                              Address address) {
    const uint4* first = first_chunk(source);
#pragma unroll
    for (int i = 0; i < kChunks / T::kThreads; ++i) {
      const int chunk = threadIdx.x % T::kThreads + i * T::kThreads, row = chunk / kRowChunks;
      const bool wanted =
          tile.sees(source.key + row % T::kKeys) && chunk % kRowChunks < kEntryChunks;
      cp_async_zfill(address(row, chunk % kRowChunks), first + in_page(chunk), wanted ? 16 : 0);
    }
  }
};

template <int Size, KvType Type, int D = kPadded<Size>>
class Stages;

// Three stages, of which two are in flight.
template <int Size, int D>
class Stages<Size, KvType::F16, D> : public StageCopier<Size, KvType::F16> {
  using T = Tiling<D>;
  static constexpr int kStages = 3;

 public:
  static constexpr int kSharedBytes = kStages * T::kStageBytes;
  static constexpr int kLookahead = 1;  // the sources that acquire() takes

  __device__ __forceinline__ Stages(const QueryTile& tile, uint4* shared)
      : tile_(tile), base_(uniform_shared_address(shared)) {}

  // `meanwhile` runs while the copies do.
  template <typename Meanwhile>
  __device__ __forceinline__ void start(StageSource first, StageSource second,
                                        Meanwhile meanwhile) const {
    request(0, first);
    request(1, second);
    meanwhile();
  }

  // Returns the offset of the next stage. ahead[0] is the one after the next.
  __device__ __forceinline__ int acquire(const StageSource* ahead) const {
    cp_async_wait_group<kStages - 2>();
    __syncthreads();
    request(stage_ > 0 ? stage_ - 1 : kStages - 1, ahead[0]);
    return stage_ * T::kStageBytes;
  }

  __device__ __forceinline__ void prepare_next() { stage_ = stage_ + 1 < kStages ? stage_ + 1 : 0; }

 private:
  __device__ __forceinline__ void request(int stage, StageSource source) const {
    if (source.page) {
      this->copy(tile_, source, [&](int row, int chunk) {
        return base_ + stage * T::kStageBytes + swizzled<D>(row, chunk);
      });
    }
    cp_async_commit_group();
  }

  const QueryTile& tile_;
  uint32_t base_;
  unsigned stage_ = 0;
};

// Two fp16 stages, then two buffers of codes and scales. While one stage is multiplied, the next is
// dequantized, the one after that is in flight, and a fourth is prefetched into L2.
template <int Size, int D>
class Stages<Size, KvType::Q8, D> : public StageCopier<Size, KvType::Q8> {
  using T = Tiling<D>;
  static constexpr int kRows = 2 * T::kKeys, kCodeBytes = kRows * D;
  static constexpr int kBufferBytes = kCodeBytes + kRows * sizeof(uint16_t);

 public:
  static constexpr int kSharedBytes = 2 * (T::kStageBytes + kBufferBytes);
  static constexpr int kLookahead = 2;

  __device__ __forceinline__ Stages(const QueryTile& tile, uint4* shared)
      : tile_(tile),
        shared_(reinterpret_cast<std::byte*>(shared)),
        base_(uniform_shared_address(shared)) {
    // When decoding, most warps have no queries, and then they alone dequantize.
    const int busy = ceil_div(tile.end - tile.begin, 16) * T::kParts * kWarp;
    first_worker_ = 2 * busy <= T::kThreads ? busy : 0;
  }

  template <typename Meanwhile>
  __device__ __forceinline__ void start(StageSource first, StageSource second,
                                        Meanwhile meanwhile) const {
    request(0, first);
    request(1, second);
    meanwhile();
    cp_async_wait_group<1>();
    __syncthreads();
    dequantize(0, 0);
  }

  __device__ __forceinline__ int acquire(const StageSource* ahead) const {
    cp_async_wait_group<0>();
    __syncthreads();
    request(stage_, ahead[0]);
    this->prefetch(ahead[1]);
    return stage_ * T::kStageBytes;
  }

  __device__ __forceinline__ void prepare_next() {
    stage_ ^= 1;
    if (threadIdx.x >= first_worker_) dequantize(stage_, first_worker_);
  }

 private:
  __device__ __forceinline__ static int buffer(int stage) {
    return 2 * T::kStageBytes + stage * kBufferBytes;
  }

  __device__ __forceinline__ void request(int stage, StageSource source) const {
    if (source.page) {
      const uint32_t start = base_ + buffer(stage);
      this->copy(tile_, source, [&](int row, int chunk) { return start + row * D + 16 * chunk; });
      if (const int row = 8 * (T::kThreads - 1 - threadIdx.x); row < kRows) {
        const int slot = this->first_slot(source) + row % T::kKeys;
        cp_async(
            start + kCodeBytes + 2 * row,
            source.page + CachePage{Size, KvType::Q8}.scale(blockIdx.y, row >= T::kKeys, slot));
      }
    }
    cp_async_commit_group();
  }

  // Called by the threads from `first_thread` on. Each takes four runs of 8 codes in one row, in an
  // order that differs from row to row, which avoids bank conflicts.
  __device__ __forceinline__ void dequantize(int stage, int first_thread) const {
    constexpr unsigned kRowThreads = D / 32;
    const auto* scales = reinterpret_cast<const uint16_t*>(shared_ + buffer(stage) + kCodeBytes);
#pragma unroll 1
    for (unsigned item = threadIdx.x - first_thread; item < kRows * kRowThreads;
         item += T::kThreads - first_thread) {
      const unsigned row = item / kRowThreads;
      const auto run = [&](int i) { return (i + row) % 4 * kRowThreads + item % kRowThreads; };
      uint2 codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes[i] = reinterpret_cast<const uint2*>(shared_ + buffer(stage) + row * D)[run(i)];
      // A value that is not seen has codes of zero, but any scale. Its weight is zero too.
      const float stored = __uint_as_float(scales[row] << 16);
      const half2 scale =
          __float2half2_rn(row < T::kKeys || fabsf(stored) < kFp16Overflow ? stored : 0);
      // The bytes 0x64 and code + 128 are the fp16 number 1152 + code.
      const auto pair = [&](uint32_t four, uint32_t selectors) {
        const half2 biased = as_pair(prmt(four ^ 0x80808080, 0x64646464, selectors));
        return as_word(__hmul2(__hsub2(biased, __float2half2_rn(1152)), scale));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [low, high] = codes[i];
        *reinterpret_cast<uint4*>(shared_ + stage * T::kStageBytes + swizzled<D>(row, run(i))) = {
            pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342)};
      }
    }
  }

  const QueryTile& tile_;
  std::byte* shared_;
  uint32_t base_;
  int first_worker_;
  unsigned stage_ = 0;
};

}  // namespace draftline::cuda
