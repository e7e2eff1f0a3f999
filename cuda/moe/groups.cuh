// An expert's rows are cut into groups of up to `Rows`. This finds a group by its number.
#pragma once

#include <cuda/std/bit>

#include "cuda/common/reduce.cuh"
#include "cuda/moe/routing.h"

namespace draftline::cuda {

struct RowGroup {
  int expert;
  int first;  // among the expert's assignments
  int total;  // the expert's assignments; 0 if there is no such group
};

// Used by a whole warp. Groups are numbered through the experts in order. So an expert's groups run
// at the same time, and all but one of them find its weights in L2.
template <int Rows>
class GroupFinder {
 public:
  __device__ __forceinline__ explicit GroupFinder(const Routes& routes) : routes_(routes) {
#pragma unroll
    for (int i = 0; i < kExperts; i += 4) {
      const uint4 four =
          __ldcg(reinterpret_cast<const uint4*>(routes.counts + kExperts * lane() + i));
      counts_[i] = four.x, counts_[i + 1] = four.y, counts_[i + 2] = four.z,
      counts_[i + 3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < kListed; ++i) {
      const int place = i * kWarp + lane();
      const bool listed = routes.listed && place < routes.rows * routes.top_k;
      listed_[i] = ::cuda::std::bit_cast<ListedAssignment>(
          listed ? __ldcg(reinterpret_cast<const uint32_t*>(routes.listed + place)) : ~0U);
    }
    int own = 0;
#pragma unroll
    for (int i = 0; i < kExperts; ++i) own += groups_of(i);
    groups_before_ = warp_inclusive_sum(own) - own;
  }

  __device__ __forceinline__ RowGroup find(int number) const {
    RowGroup own{};
    unsigned index = number - groups_before_;  // wraps around in all lanes past the group
#pragma unroll
    for (int i = 0; i < kExperts; ++i) {
      if (index < groups_of(i))
        own = {kExperts * lane() + i, static_cast<int>(index * Rows), static_cast<int>(counts_[i])};
      index -= groups_of(i);
    }
    const auto share = [](int value) -> int { return __reduce_add_sync(kAllLanes, value); };
    return {share(own.expert), share(own.first), share(own.total)};
  }

  // Writes the group's assignments to shared memory. __syncwarp() must follow.
  __device__ __forceinline__ void list(const RowGroup& group, Assignment* out) const {
    if (!routes_.listed) {
      const int place = group.first + lane();
      if (place < group.total) out[lane()] = {__ldcg(routes_.assigned_to(group.expert) + place)};
      return;
    }
    int before = -group.first;
#pragma unroll
    for (const ListedAssignment own : listed_) {
      const unsigned matches = __ballot_sync(kAllLanes, own.expert == group.expert);
      const unsigned row = before + __popc(matches & ((1U << lane()) - 1));
      if (own.expert == group.expert && row < Rows) out[row] = {own.code};
      before += __popc(matches);
    }
  }

 private:
  static constexpr int kExperts = kMaxExperts / kWarp, kListed = kMaxListed / kWarp;  // per lane

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ unsigned groups_of(int i) const {
    return ceil_div<unsigned>(counts_[i], Rows);
  }

  const Routes& routes_;
  unsigned counts_[kExperts];
  ListedAssignment listed_[kListed];
  int groups_before_;  // in earlier lanes
};

}  // namespace draftline::cuda
