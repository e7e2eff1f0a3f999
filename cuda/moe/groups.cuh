// How a block of the grouped matmul finds its group: up to `Rows` of the rows that go to one
// expert.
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

// In shared memory.
struct GroupRows {
  RowGroup group;
  Assignment assignments[kWarp];
};

// Called by one warp. Groups are numbered through the experts in order. So an expert's groups run
// at the same time, and all but one of them find its weights in L2.
template <int Rows>
__device__ __forceinline__ void find_group(const Routes& routes, int index, GroupRows& found) {
  constexpr int kEach = kMaxExperts / kWarp;
  RowGroup& group = found.group;
  const int lane = threadIdx.x;
  unsigned counts[kEach];
#pragma unroll
  for (int i = 0; i < kEach; i += 4) {
    const uint4 four = __ldcg(reinterpret_cast<const uint4*>(routes.counts + kEach * lane + i));
    counts[i] = four.x, counts[i + 1] = four.y, counts[i + 2] = four.z, counts[i + 3] = four.w;
  }
  const auto groups_of = [&](int i) -> int { return ceil_div<unsigned>(counts[i], Rows); };
  int own = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) own += groups_of(i);
  const int end = warp_inclusive_sum(own);

  if (lane == kWarp - 1 && index >= end) group = {};
  index -= end - own;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (index >= 0 && index < groups_of(i)) {
      group = {kEach * lane + i, index * Rows, static_cast<int>(counts[i])};
    }
    index -= groups_of(i);
  }
  __syncwarp();
  if (const int place = group.first + lane; place < group.total) {
    found.assignments[lane] = {__ldcg(routes.assigned_to(group.expert) + place)};
  }
}

// find_group() for listed assignments. Here a group's number is the place in the list of its first
// assignment, so not every number has a group.
template <int Rows>
__device__ __forceinline__ void find_listed_group(const Routes& routes, int index,
                                                  GroupRows& found) {
  constexpr int kEach = kMaxListed / kWarp;
  const int lane = threadIdx.x;
  const auto load = [&](int i) {
    return ::cuda::std::bit_cast<ListedAssignment>(
        __ldcg(reinterpret_cast<const uint32_t*>(routes.listed + i)));
  };
  const int expert = load(index).expert;
  ListedAssignment own[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) own[i] = load(i * kWarp + lane);

  const auto count_below = [](unsigned lanes, int end) {
    return __popc(lanes & __funnelshift_lc(~0U, 0, max(end, 0)));
  };
  unsigned matches[kEach];
  int first = 0, total = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    matches[i] = __ballot_sync(
        kAllLanes, own[i].expert == expert && i * kWarp + lane < routes.rows * routes.top_k);
    first += count_below(matches[i], index - i * kWarp);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const unsigned row = total + count_below(matches[i], lane) - first;
    if (matches[i] >> lane & 1 && row < Rows) found.assignments[row] = {own[i].code};
    total += __popc(matches[i]);
  }
  if (lane == 0) found.group = {expert, first, first % Rows == 0 ? total : 0};
}

// Called by a block's first warp. The shared expert takes every row.
template <int Rows>
__device__ __forceinline__ void find_shared_group(const Routes& routes, int index,
                                                  GroupRows& found) {
  if (threadIdx.x == 0) found.group = {0, index * Rows, routes.rows};
  found.assignments[threadIdx.x] = Assignment::of(index * Rows + threadIdx.x, routes.top_k);
}

}  // namespace draftline::cuda
