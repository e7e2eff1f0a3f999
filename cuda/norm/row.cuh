// Building blocks for kernels in which a block works on one row, 8 columns to a thread.
#pragma once

#include <algorithm>

#include "cuda/common/reduce.cuh"
#include "cuda/common/row_scale.cuh"
#include "cuda/common/split_k.cuh"

namespace draftline::cuda {

inline constexpr int kMaxRowThreads = 512;

// Caps a kernel at 56 registers a thread if it has 512 threads, and at 72 if it has 384. With more,
// the next matmul could not start on this SM under PDL until the row is done.
#define DRAFTLINE_FITS_BESIDE_MATMUL(threads) __launch_bounds__((threads) + 2 * kWarp, 2)

// Depends on the width alone, because it decides the order of the sum of squares.
inline int row_threads(int width) { return std::min(round_up(width / 8, kWarp), kMaxRowThreads); }

// RMSNorm's factor. It is NaN, not zero, if the squares overflowed.
__device__ __forceinline__ float inverse_rms(float squares, int width, float epsilon) {
  return isfinite(squares) ? rsqrtf(fmaf(squares, rcp_approx(width), epsilon)) : NAN;
}

// How a row of RMSNorm(x) is stored, given (sum of x^2, sum of (x * weight)^2).
struct NormalizedRow {
  float bound;   // see row_scale.cuh
  float factor;  // for x * weight

  __device__ __forceinline__ NormalizedRow(float2 squares, int width, float epsilon) {
    const float inverse = inverse_rms(squares.x, width, epsilon);
    bound = sqrt_approx(squares.y) * inverse;
    factor = inverse * store_scale(bound);
  }
};

// Called by the whole block before it writes RMSNorm(x) to a row of `out`, with this thread's part
// of those sums. Writes the row's bound, and returns the factor.
__device__ __forceinline__ float begin_normalized_row(float2 squares, int width, float epsilon,
                                                      const ActivationsView& out, int row) {
  __shared__ float2 slots[kWarp];
  const NormalizedRow normalized(block_reduce(squares, slots, Sum{}), width, epsilon);
  if (threadIdx.x == 0) out.bounds[row] = normalized.bound;
  return normalized.factor;
}

// Called by the whole block. Writes a row of `out`, whose Vec8 at each column is values(column).
// That is called twice: for the row's L2 norm, and for the store.
template <typename Values>
__device__ __forceinline__ void store_row(const ActivationsView& out, int row, int width,
                                          Values values) {
  __shared__ float slots[kWarp];
  float squares = 0;
  for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
    squares = sum_of_squares(values(column), squares);
  }
  const float bound = sqrtf(block_reduce(squares, slots, Sum{}));
  if (threadIdx.x == 0) out.bounds[row] = bound;
  for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
    (values(column) * store_scale(bound)).store(out, row, column);
  }
}

// A thread's part of a row: up to `Held` Vec8s in registers, with zeros past the row's end.
template <int Held, int Threads = kMaxRowThreads>
struct RowFragment {
  Vec8 vecs[Held] = {};

  // Calls visit(index, column) for the Vec8s within the row.
  template <typename Visit>
  __device__ __forceinline__ static void each(int width, Visit visit) {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      const int column = 8 * (static_cast<int>(threadIdx.x) + i * Threads);
      if (column < width) visit(i, column);
    }
  }
  __device__ __forceinline__ static void prefetch(const float* row, int width) {
    each(width, [&](int, int column) { prefetch_l2(row + column); });
  }
  __device__ __forceinline__ static RowFragment load(const float* row, int width) {
    RowFragment x;
    each(width, [&](int i, int column) { x[i] = Vec8::load(row + column); });
    return x;
  }
  // load() in two halves, by way of shared memory, for a kernel with no registers to spare
  // meanwhile.
  __device__ __forceinline__ static void start_load(const float* row, int width, float* shared) {
    each(width, [&](int, int column) {
      cp_async(shared_address(shared + column), row + column);
      cp_async(shared_address(shared + column + 4), row + column + 4);
    });
  }
  __device__ __forceinline__ static RowFragment finish_load(int width, const float* shared) {
    cp_async_wait_all();
    return load(shared, width);
  }
  __device__ __forceinline__ static RowFragment sum_of(const SplitKSums& y, int row) {
    RowFragment x;
    each(y.columns, [&](int i, int column) { x[i] = sum_splits_vec<8>(y, row, column); });
    return x;
  }
  __device__ __forceinline__ Vec8& operator[](int i) { return vecs[i]; }
  __device__ __forceinline__ const Vec8& operator[](int i) const { return vecs[i]; }

  // this += RMSNorm(x). `slots` is as for block_reduce().
  __device__ __forceinline__ void add_normalized(const RowFragment& x, int width,
                                                 const RmsNorm& norm, float* slots) {
    const RowFragment weights = load(norm.weight, width);
    float squares = 0;
#pragma unroll
    for (const Vec8& vec : x.vecs) squares = sum_of_squares(vec, squares);
    const float factor = inverse_rms(block_reduce(squares, slots, Sum{}), width, norm.epsilon);
#pragma unroll
    for (int i = 0; i < Held; ++i) vecs[i].add(x[i] * factor, weights[i]);
  }

  // out[row] = RMSNorm(this)
  __device__ __forceinline__ void store_normalized(const ActivationsView& out, int row, int width,
                                                   const RowFragment& weights,
                                                   float epsilon) const {
    float2 squares{};
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      squares = {sum_of_squares(vecs[i], squares.x),
                 sum_of_squares(vecs[i] * weights[i], squares.y)};
    }
    const float factor = begin_normalized_row(squares, width, epsilon, out, row);
    each(width,
         [&](int i, int column) { (vecs[i] * factor * weights[i]).store(out, row, column); });
  }
};

}  // namespace draftline::cuda
