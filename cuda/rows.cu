// Kernels between the products: they finish one row of the residual stream and make it an input.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/ptx.cuh"

namespace draftline::cuda {
namespace {

constexpr int kMaxThreads = 512;

// The columns that a thread works on at a time: 16 bytes of halves.
struct Octet {
  float v[8];

  __device__ __forceinline__ static Octet load(const float* at) {
    const float4 a = reinterpret_cast<const float4*>(at)[0],
                 b = reinterpret_cast<const float4*>(at)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  __device__ __forceinline__ void store(float* at) const {
    reinterpret_cast<float4*>(at)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(at)[1] = {v[4], v[5], v[6], v[7]};
  }
  __device__ __forceinline__ void store_scaled(uint16_t* at, float scale,
                                               const Octet& weight) const {
    const auto pair = [&](int i) {
      return saturated_pair(v[i] * scale * weight.v[i], v[i + 1] * scale * weight.v[i + 1]);
    };
    *reinterpret_cast<uint4*>(at) = {pair(0), pair(2), pair(4), pair(6)};
  }
};

// Depends on the width alone, as the order of the sum of squares must.
int threads_for(int width) { return std::min(round_up(width / 8, kWarp), kMaxThreads); }

struct NormArguments {
  Partials addends;  // may have no splits
  const float* x;    // null for zeros
  float* sum;        // where x + addends goes, if there are any
  const int32_t* select;
  int width;
  Norm norm;
  RowsView out;
};

// The loads of four splits are in flight together.
__device__ __forceinline__ void add_splits(const Partials& addends, int row, int column,
                                           Octet& sum) {
#pragma unroll 1
  for (int first = 0; first < addends.splits; first += 4) {
    Octet more[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < addends.splits) more[i] = Octet::load(addends.at(first + i, row, column));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e)
      sum.v[e] += (more[0].v[e] + more[1].v[e]) + (more[2].v[e] + more[3].v[e]);
  }
}

// A block takes a row. Up to a width of 4096, every value stays in registers. The bounds cap those
// at 56 a thread: with more, the next product could not start on this multiprocessor until the row
// is done, and would finish late there.
__global__ void __launch_bounds__(kMaxThreads + 2 * kWarp, 2) norm_kernel(NormArguments a) {
  __shared__ float slots[kWarp];
  release_next();
  const int row = blockIdx.x, first = 8 * threadIdx.x, stride = 8 * blockDim.x;
  const int last = first + (a.width - 1 - first) / stride * stride;
  if (first < a.width) prefetch_l2(a.norm.weight + last);
  await_previous();
  const size_t start = static_cast<size_t>(a.select ? a.select[row] : row) * a.width;

  Octet value{};
  float squares = 0;
#pragma unroll 1
  for (int column = first; column < a.width; column += stride) {
    value = a.x ? Octet::load(a.x + start + column) : Octet{};
    add_splits(a.addends, row, column, value);
    if (a.sum) value.store(a.sum + start + column);
#pragma unroll
    for (const float v : value.v) squares = fmaf(v, v, squares);
  }
  const Octet last_weight = first < a.width ? Octet::load(a.norm.weight + last) : Octet{};
  const float scale = rsqrtf(reduce_block(squares, slots, Sum{}) / a.width + a.norm.epsilon);

  if (first < a.width) value.store_scaled(a.out.at(row, last), scale, last_weight);
#pragma unroll 1
  for (int column = first; column < last; column += stride) {
    Octet::load((a.sum ? a.sum : a.x) + start + column)
        .store_scaled(a.out.at(row, column), scale, Octet::load(a.norm.weight + column));
  }
}

struct TapArguments {
  const float* x;
  int width;
  float scale;
  RowsView out;
  int first_column;
};

__global__ void __launch_bounds__(kMaxThreads) tap_kernel(TapArguments a) {
  release_next();
  await_previous();
  const float* row = a.x + size_t{blockIdx.x} * a.width;
  for (int column = 8 * threadIdx.x; column < a.width; column += 8 * blockDim.x) {
    Octet::load(row + column)
        .store_scaled(a.out.at(blockIdx.x, a.first_column + column), a.scale,
                      {{1, 1, 1, 1, 1, 1, 1, 1}});
  }
}

}  // namespace

void normalize(Stream& stream, const float* x, const int32_t* select, int rows, const Norm& norm,
               Activations& out) {
  stream.launch(norm_kernel, {dim3(rows), threads_for(out.width)},
                {{}, x, nullptr, select, out.width, norm, view_of(out)});
}

void add_and_normalize(Stream& stream, const Partials& partials, bool accumulate, float* x,
                       const Norm& norm, Activations& out) {
  stream.launch(norm_kernel, {dim3(partials.rows), threads_for(out.width)},
                {partials, accumulate ? x : nullptr, x, nullptr, out.width, norm, view_of(out)});
}

void tap(Stream& stream, const float* x, int rows, int width, float scale, Activations& out,
         int column) {
  stream.launch(tap_kernel, {dim3(rows), threads_for(width)},
                {x, width, scale, view_of(out), column});
}

}  // namespace draftline::cuda
