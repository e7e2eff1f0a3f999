// What the parts of the Gated DeltaNet kernels share: their arguments, and the stage in shared
// memory through which a run of rows goes.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/common/ptx.cuh"
#include "ops/recurrent.h"

namespace draftline::cuda::delta {

inline constexpr int kRun = 16;

struct DeltaArguments {
  DeltaNet net;
  RecurrentLayout layout;
  const SequenceSlice* slices;
  SplitKSums projected;
  const float* input_bounds;
  float z_norm;  // max_row_norm() of the projection to z
  ActivationsView out;
};

// The L2 normalization of q and k is applied to their dot products, not to the vectors.
struct alignas(16) RowScalars {
  float beta, decay, q_scale, k_scale;
};

template <int Size>
struct Stage {
  static constexpr int kQ = 0, kK = Size, kV = 2 * Size, kZ = 3 * Size;
  alignas(16) float rows[kRun][4 * Size];
  alignas(16) float outputs[kRun][Size];
  RowScalars scalars[kRun];
  float input_bounds[kRun];                       // see row_scale.cuh
  float gates[SplitKSums::kMaxSplits][2 * kRun];  // each row's b and a, split by split
};

// Consecutive positions that are all logged or all new.
struct Run {
  int begin;
  int count;
  bool is_new;
  int first_row;  // in the batch, if is_new
};

// The run from `position`, which is empty at the slice's end.
__device__ __forceinline__ Run run_at(const SequenceSlice& slice, int position) {
  return {position, end_of_run(slice, position, kRun) - position, position >= slice.position,
          slice.first_row + position - slice.position};
}

template <typename T>
__device__ __forceinline__ T& as(float* at) {
  return *reinterpret_cast<T*>(at);
}

// A team is a group of 2 * Size threads with one role, as in warp specialization. This is a
// thread's index in its team.
template <int Size>
__device__ __forceinline__ unsigned member() {
  return threadIdx.x % (2 * Size);
}

}  // namespace draftline::cuda::delta
