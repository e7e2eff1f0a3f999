// Finds where the best so many of a row's ranks end, without sorting them.
#pragma once

#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

using Rank = unsigned long long;  // rank_of's, as CUDA's atomics spell the type

inline constexpr int kSelectThreads = 1024;  // in a block that selects

// One to a block, however many selections its kernel makes.
struct Selection {
  static constexpr int kDigitBits = 11;

  uint32_t histogram[1 << kDigitBits];
  uint32_t warp_totals[kWarp];
  struct {
    int digit;
    uint32_t wanted, weight;
  } crossing;

  __device__ __forceinline__ static Selection& shared() {
    __shared__ Selection selection;
    return selection;
  }
};

// The rank at which the weights, taken best first, reach `wanted`; 0 if they never do. This
// thread's share of the ranks comes from each(visit). A radix selection, from the top digit down.
template <typename Each, typename Weigh>
__device__ __forceinline__ Rank select_rank(Each each, Weigh weigh, uint32_t wanted) {
  constexpr int kDigitBits = Selection::kDigitBits, kBuckets = 1 << kDigitBits;
  uint32_t* histogram = Selection::shared().histogram;
  uint32_t* warp_totals = Selection::shared().warp_totals;
  auto& crossing = Selection::shared().crossing;
  static_assert(kBuckets == 2 * kSelectThreads);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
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

    const uint32_t own = histogram[high] + histogram[high - 1];
    uint32_t through = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (lane == kWarp - 1) warp_totals[warp] = through;
    __syncthreads();
    uint32_t above = through - own + reduce_lanes(lane < warp ? warp_totals[lane] : 0, Sum{});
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
    if (wanted == crossing.weight) break;  // the whole bucket is in
  }
  return prefix;
}

}  // namespace draftline::cuda
