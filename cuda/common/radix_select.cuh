// A block-wide radix select: finds where the best so many ranks end, without sorting them.
#pragma once

#include "cuda/common/reduce.cuh"

namespace draftline::cuda {

using Rank = unsigned long long;  // from rank_of(), in the type that CUDA's atomics take

inline constexpr int kSelectThreads = 1024;  // in a block that calls radix_select()

// One per block, however many selections its kernel makes.
struct RadixSelectStorage {
  static constexpr int kDigitBits = 11;

  uint32_t histogram[1 << kDigitBits];
  uint32_t warp_totals[kWarp];
  struct {
    int digit;
    uint32_t wanted, weight;
  } crossing;  // the bucket in which the running sum reaches what is wanted

  __device__ __forceinline__ static RadixSelectStorage& shared() {
    __shared__ RadixSelectStorage storage;
    return storage;
  }
};

// Takes ranks from the best down until their weights reach `wanted`. Returns a threshold that
// exactly those ranks meet, or 0 if the weights never get there. each(visit) calls visit(rank) for
// this thread's ranks, and weigh(rank) gives a rank's weight.
template <typename Each, typename Weigh>
__device__ __forceinline__ Rank radix_select(Each each, Weigh weigh, uint32_t wanted) {
  constexpr int kDigitBits = RadixSelectStorage::kDigitBits, kBuckets = 1 << kDigitBits;
  uint32_t* histogram = RadixSelectStorage::shared().histogram;
  auto& crossing = RadixSelectStorage::shared().crossing;
  static_assert(kBuckets == 2 * kSelectThreads);
  const int high = kBuckets - 1 - 2 * threadIdx.x;  // this thread's two buckets: high, high - 1

  Rank prefix = 0, known = 0;
  for (int top = 64; top > 0; top -= kDigitBits) {
    const int shift = max(top - kDigitBits, 0);
    __syncthreads();
    histogram[high] = histogram[high - 1] = 0;
    if (threadIdx.x == 0) crossing.digit = -1;
    __syncthreads();
    each([&](Rank rank) {
      if ((rank & known) == prefix) atomicAdd(&histogram[(rank >> shift) % kBuckets], weigh(rank));
    });
    __syncthreads();

    uint32_t above = block_exclusive_sum(histogram[high] + histogram[high - 1],
                                         RadixSelectStorage::shared().warp_totals);
    for (int digit = high; digit >= high - 1; above += histogram[digit--]) {
      if (above < wanted && above + histogram[digit] >= wanted) {
        crossing = {digit, wanted - above, histogram[digit]};
      }
    }
    __syncthreads();

    if (crossing.digit < 0) return 0;
    prefix |= static_cast<Rank>(crossing.digit) << shift;
    known = ~Rank{0} << shift;
    wanted = crossing.wanted;
    if (wanted == crossing.weight) break;  // the whole bucket is taken
  }
  return prefix;
}

}  // namespace draftline::cuda
