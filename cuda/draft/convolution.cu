// The convolutions around a sublayer. A thread takes one column of one row.
#include "cuda/common/ptx.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/draft/drafting.h"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Partials products;  // the deltas for side 0, the sublayer's output for side 1
  Convolution convolution;
  int width;
  int block;
  RowsView in, out;  // side 0
  float* x;          // side 1

  __device__ __forceinline__ int groups() const { return width / convolution.group; }
  __device__ __forceinline__ float base(int side, int tap, int column) const {
    return convolution.base[(side * convolution.taps + tap) * width + column];
  }
  __device__ __forceinline__ int delta_column(int side, int tap, int column) const {
    return (side * convolution.taps + tap) * groups() + column / convolution.group;
  }
  __device__ __forceinline__ float& output_delta(int row, int tap, int column) const {
    const size_t pitch = size_t{2} * convolution.taps * groups();
    return convolution.deltas[row * pitch + delta_column(1, tap, column)];
  }
};

__global__ void __launch_bounds__(kThreads) input_kernel(Arguments a) {
  release_next();
  await_previous();
  const int row = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= a.width) return;
  const int taps = min(a.convolution.taps, row % a.block + 1);
  float sum = 0;
  for (int tap = 0; tap < taps; ++tap) {
    const float delta = total(a.products, row, a.delta_column(0, tap, column));
    const float later = total(a.products, row, a.delta_column(1, tap, column));
    const float value = __half2float(__ushort_as_half(*a.in.at(row - tap, column)));
    sum = fmaf(a.base(0, tap, column) + delta, value, sum);
    if (column % a.convolution.group == 0) a.output_delta(row, tap, column) = later;
  }
  *a.out.at(row, column) = __half_as_ushort(finite_half(sum));
}

__global__ void __launch_bounds__(kThreads) output_kernel(Arguments a) {
  release_next();
  await_previous();
  const int row = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= a.width) return;
  const int taps = min(a.convolution.taps, row % a.block + 1);
  float* x = a.x + static_cast<size_t>(row) * a.width + column;
  float sum = *x;
  for (int tap = 0; tap < taps; ++tap) {
    sum = fmaf(a.base(1, tap, column) + a.output_delta(row, tap, column),
               total(a.products, row - tap, column), sum);
  }
  *x = sum;
}

}  // namespace

void CudaDraftOps::convolve_input(const Activations& in, const Convolution& convolution, int rows,
                                  int block, Activations& out) {
  const Partials deltas = multiply_split(stream_, in, rows, {Linear{convolution.projection}});
  stream_.launch(input_kernel, {dim3(ceil_div(in.width, kThreads), rows), kThreads},
                 {deltas, convolution, in.width, block, view_of(in), view_of(out), nullptr});
}

void CudaDraftOps::convolve_output(const Activations& in, const Linear& linear,
                                   const Convolution& convolution, int rows, int block, float* x) {
  const int width = linear.weight->outputs;
  const Partials y = multiply_split(stream_, in, rows, {linear});
  stream_.launch(output_kernel, {dim3(ceil_div(width, kThreads), rows), kThreads},
                 {y, convolution, width, block, {}, {}, x});
}

}  // namespace draftline::cuda
