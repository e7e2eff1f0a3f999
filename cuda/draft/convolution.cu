// DFlash2's dynamic convolutions: side 0 is on a sublayer's input, and side 1 on its output. Each
// is causal, and runs along the rows of a draft block. A tap's coefficient is a fixed base plus a
// delta that is projected from the row's input; ops/drafting/dflash2.h has the equation and the
// shapes. A thread takes one column of one row.
#include "cuda/common/row_scale.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/draft/drafting.h"
#include "cuda/gemm/matmul.h"

namespace draftline::cuda {
namespace {

constexpr int kThreads = 256;

struct ConvolutionArguments {
  SplitKSums projected;  // the deltas for side 0, the sublayer's output for side 1
  Convolution convolution;
  int width;
  int block;                // rows in a draft block
  ActivationsView in, out;  // side 0
  float* x;                 // side 1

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

__global__ void __launch_bounds__(kThreads) convolve_input_kernel(ConvolutionArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int row = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= a.width) return;
  const int taps = min(a.convolution.taps, row % a.block + 1);
  float sum = 0;
  float bound = 0;  // an estimate, which holds for coefficients near 1 and can only affect drafts
  for (int tap = 0; tap < taps; ++tap) {
    const float in_bound = a.in.bounds[row - tap];
    bound = fmaxf(bound, in_bound);
    const float delta = sum_splits(a.projected, row, a.delta_column(0, tap, column));
    const float later = sum_splits(a.projected, row, a.delta_column(1, tap, column));
    const float value =
        __half2float(__ushort_as_half(*a.in.at(row - tap, column))) * load_scale(in_bound);
    sum = fmaf(a.base(0, tap, column) + delta, value, sum);
    if (column % a.convolution.group == 0) a.output_delta(row, tap, column) = later;
  }
  *a.out.at(row, column) = __half_as_ushort(__float2half_rn(sum * store_scale(bound)));
  if (column == 0) a.out.bounds[row] = bound;
}

__global__ void __launch_bounds__(kThreads) convolve_output_kernel(ConvolutionArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int row = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= a.width) return;
  const int taps = min(a.convolution.taps, row % a.block + 1);
  float* x = a.x + static_cast<size_t>(row) * a.width + column;
  float sum = *x;
  for (int tap = 0; tap < taps; ++tap) {
    sum = fmaf(a.base(1, tap, column) + a.output_delta(row, tap, column),
               sum_splits(a.projected, row - tap, column), sum);
  }
  *x = sum;
}

}  // namespace

void CudaDraftOps::convolve_input(const Activations& in, const Convolution& convolution, int rows,
                                  int block, Activations& out) {
  const SplitKSums deltas = matmul_split_k(stream_, in, rows, {Linear{convolution.projection}});
  stream_.launch(convolve_input_kernel, {dim3(ceil_div(in.width, kThreads), rows), kThreads},
                 {deltas, convolution, in.width, block, view_of(in), view_of(out), nullptr});
}

void CudaDraftOps::convolve_output(const Activations& in, const Linear& linear,
                                   const Convolution& convolution, int rows, int block, float* x) {
  const int width = linear.weight->outputs;
  const SplitKSums y = matmul_split_k(stream_, in, rows, {linear});
  stream_.launch(convolve_output_kernel, {dim3(ceil_div(width, kThreads), rows), kThreads},
                 {y, convolution, width, block, {}, {}, x});
}

}  // namespace draftline::cuda
