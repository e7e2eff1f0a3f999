// LFM2's gated short convolution, out = c * conv(b * x), from the projection's split-K sums,
// [rows][b, c, x][width], to the next matmul's input. Earlier passes' b * x are in the log, a ring
// buffer in the sequence's recurrent state (ops/batch.h).
//
// A block takes a row, and recomputes b * x for the rows before it. What a slice's last rows write
// to the log can overwrite what its first rows read. One block therefore takes all the rows that
// read the log, and writes the log afterwards.
#include "cuda/gemm/matmul.h"
#include "cuda/norm/row.cuh"
#include "cuda/recurrent/recurrent.h"

namespace draftline::cuda {
namespace {

constexpr int kTaps = ShortConvolution::kTaps;

struct ShortConvolutionArguments {
  ShortConvolution convolution;
  RecurrentLayout layout;
  const SequenceSlice* slices;
  SplitKSums projected;
  ActivationsView out;
};

// The grid is [row of the slice][slice].
__global__ void __launch_bounds__(kMaxRowThreads)
    short_convolution_kernel(const __grid_constant__ ShortConvolutionArguments a) {
  griddepcontrol_launch_dependents();
  const SequenceSlice slice = a.slices[blockIdx.y];
  const int width = a.convolution.width, first = blockIdx.x;
  griddepcontrol_wait();
  if (first >= slice.rows || (first > 0 && first < kTaps - 1)) return;

  // `r` counts rows from the slice's first, and is negative for logged ones.
  const auto projected = [&](int r, int part, int column) {
    return sum_splits_vec<8>(a.projected, slice.first_row + r, part * width + column);
  };
  const auto logged = [&](int r, int column) {
    return reinterpret_cast<float*>(a.layout.input(slice.state_view, slice.position + r)) + column;
  };
  const auto input = [&](int r, int column) {
    if (r >= 0) return projected(r, 0, column) * projected(r, 2, column);
    return slice.position + r >= 0 ? Vec8::load(logged(r, column)) : Vec8{};
  };

  const int end = first > 0 ? first + 1 : min(kTaps - 1, slice.rows);
#pragma unroll 1
  for (int r = first; r < end; ++r) {
    store_row(a.out, slice.first_row + r, width, [&](int column) {
      Vec8 sum{};
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        Vec8 weights;
#pragma unroll
        for (int i = 0; i < 8; ++i) weights.v[i] = a.convolution.kernel[(column + i) * kTaps + tap];
        sum.add(weights, input(r + tap - (kTaps - 1), column));
      }
      return projected(r, 1, column) * sum;
    });
    __syncthreads();  // store_row's reduction may now run again
  }

  if (first > 0) return;
#pragma unroll 1
  for (int r = max(slice.state_view.to - a.layout.history - slice.position, 0); r < slice.rows;
       ++r) {
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
      input(r, column).store(logged(r, column));
    }
  }
}

}  // namespace

void CudaRecurrentOps::short_convolution(const Activations& in, const ShortConvolution& convolution,
                                         const RecurrentLayout& layout, const ForwardBatch& batch,
                                         Activations& out) {
  const SplitKSums projected =
      matmul_split_k(stream_, in, batch.row_count, {convolution.projection});
  stream_.launch(short_convolution_kernel,
                 {dim3(batch.longest_slice, batch.slice_count), row_threads(convolution.width)},
                 {convolution, layout, batch.slices, projected, view_of(out)});
}

}  // namespace draftline::cuda
