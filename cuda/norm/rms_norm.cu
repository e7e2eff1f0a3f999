// The fused residual add and RMSNorm, and plain conversion to matmul inputs. The residual x is fp32
// [rows][width], and y is a matmul's split-K sums. The output is fp16, with a scale for each row
// (common/row_scale.cuh). A block takes a row.
#include "cuda/norm/norm.h"
#include "cuda/norm/row.cuh"

namespace draftline::cuda {
namespace {

constexpr int kBlockColumns = 8 * kMaxRowThreads;  // at one Vec8 per thread

// Where an auxiliary hidden state goes: some columns of a drafter's input. Several kernels write
// each of those rows, so the rows cannot be scaled. A finite value beyond fp16 is clamped, which
// can change a draft but never the output.
struct AuxColumns {
  ActivationsView out;
  int first_column;
  float scale;

  __device__ __forceinline__ void store(int row, int column, Vec8 x) const {
    constexpr float kLargest = 65504;
    x = x * scale;
#pragma unroll
    for (float& value : x.v) {
      if (isfinite(value)) value = fminf(fmaxf(value, -kLargest), kLargest);
    }
    x.store(out.at(row, first_column + column));
    if (column == 0) out.bounds[row] = kUnscaled;
  }
};

struct NormArguments {
  SplitKSums y;           // may have no splits
  const float* x;         // null for zeros
  float* sum;             // gets x + y; null if y has no splits
  const int32_t* select;  // the row of x for each output row; null for all, in order
  int width;
  RmsNorm norm;
  ActivationsView out;
  AuxColumns aux;  // also gets x + y, in a kernel with StoresAux

  __device__ __forceinline__ size_t start(int row) const {
    return static_cast<size_t>(select ? select[row] : row) * width;
  }
  __device__ __forceinline__ Vec8 residual(size_t start, int column) const {
    return x ? Vec8::load(x + start + column) : Vec8{};
  }
};

// Each thread keeps `Held` Vec8s of the row in registers.
template <int Held, bool StoresAux>
__global__ void DRAFTLINE_FITS_BESIDE_MATMUL(kMaxRowThreads) rms_norm_kernel(NormArguments a) {
  using Row = RowFragment<Held>;
  griddepcontrol_launch_dependents();
  // The registers have room for the loads of four splits and for two more Vec8s. So a kernel that
  // holds one Vec8 loads x and the weights first, and one that holds two loads them afterwards.
  Row x, weights;
  if constexpr (Held == 1) weights = Row::load(a.norm.weight, a.width);
  if constexpr (Held > 1) Row::prefetch(a.norm.weight, a.width);
  griddepcontrol_wait();
  const int row = blockIdx.x;
  const size_t start = a.start(row);
  if constexpr (Held > 1) x = Row::sum_of(a.y, row), weights = Row::load(a.norm.weight, a.width);
  Row::each(a.width, [&](int i, int column) {
    Vec8 sum = a.residual(start, column);
    sum.add(1, Held == 1 ? sum_splits_vec<8>(a.y, row, column) : x[i]);
    if (a.sum) sum.store(a.sum + start + column);
    x[i] = sum;
  });
  x.store_normalized(a.out, row, a.width, weights, a.norm.epsilon);
  if constexpr (StoresAux) {
    Row::each(a.width, [&](int i, int column) { a.aux.store(row, column, x[i]); });
  }
}

// For a row too wide for the registers, which is read a second time.
__global__ void DRAFTLINE_FITS_BESIDE_MATMUL(kMaxRowThreads) wide_rms_norm_kernel(NormArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int row = blockIdx.x, first = 8 * threadIdx.x;
  const size_t start = a.start(row);
  float2 squares{};
#pragma unroll 1
  for (int column = first; column < a.width; column += kBlockColumns) {
    Vec8 x = sum_splits_vec<8>(a.y, row, column);
    x.add(1, a.residual(start, column));
    if (a.sum) x.store(a.sum + start + column);
    squares = {sum_of_squares(x, squares.x),
               sum_of_squares(x * Vec8::load(a.norm.weight + column), squares.y)};
  }
  const float factor = begin_normalized_row(squares, a.width, a.norm.epsilon, a.out, row);
#pragma unroll 1
  for (int column = first; column < a.width; column += kBlockColumns) {
    const Vec8 x = Vec8::load((a.sum ? a.sum : a.x) + start + column);
    (x * factor * Vec8::load(a.norm.weight + column)).store(a.out.at(row, column));
  }
}

template <bool StoresAux = false>
void launch_norm(Stream& stream, int rows, const NormArguments& a) {
  const auto kernel = a.width <= kBlockColumns       ? rms_norm_kernel<1, StoresAux>
                      : a.width <= 2 * kBlockColumns ? rms_norm_kernel<2, StoresAux>
                                                     : wide_rms_norm_kernel;
  stream.launch(kernel, {dim3(rows), row_threads(a.width)}, a);
}

// Writes RMSNorm(x) to a.sum.
__global__ void __launch_bounds__(kMaxRowThreads) float_rms_norm_kernel(NormArguments a) {
  __shared__ float slots[kWarp];
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const float* x = a.x + a.start(blockIdx.x);
  float squares = 0;
  for (int column = 8 * threadIdx.x; column < a.width; column += kBlockColumns) {
    squares = sum_of_squares(Vec8::load(x + column), squares);
  }
  const float factor = inverse_rms(block_reduce(squares, slots, Sum{}), a.width, a.norm.epsilon);
  for (int column = 8 * threadIdx.x; column < a.width; column += kBlockColumns) {
    (Vec8::load(x + column) * factor * Vec8::load(a.norm.weight + column))
        .store(a.sum + size_t{blockIdx.x} * a.width + column);
  }
}

struct ConvertArguments {
  const float* x;
  const int32_t* select;
  int width;
  AuxColumns to;
  bool whole_rows;
};

__global__ void __launch_bounds__(kMaxRowThreads) convert_kernel(ConvertArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int row = blockIdx.x;
  const float* x = a.x + static_cast<size_t>(a.select ? a.select[row] : row) * a.width;
  if (a.whole_rows) {
    return store_row(a.to.out, row, a.width,
                     [&](int column) { return Vec8::load(x + column) * a.to.scale; });
  }
  for (int column = 8 * threadIdx.x; column < a.width; column += 8 * blockDim.x) {
    a.to.store(row, column, Vec8::load(x + column));
  }
}

}  // namespace

void rms_norm(Stream& stream, const float* x, const int32_t* select, int rows, const RmsNorm& norm,
              Activations& out) {
  if (!norm.weight) {
    return stream.launch(convert_kernel, {dim3(rows), row_threads(out.width)},
                         {x, select, out.width, {view_of(out), 0, 1}, true});
  }
  launch_norm(stream, rows, {{}, x, nullptr, select, out.width, norm, view_of(out)});
}

void rms_norm_floats(Stream& stream, const float* x, const int32_t* select, int rows, int width,
                     const RmsNorm& norm, float* out) {
  stream.launch(float_rms_norm_kernel, {dim3(rows), row_threads(width)},
                {{}, x, out, select, width, norm});
}

void add_rms_norm(Stream& stream, const SplitKSums& y, bool accumulate, float* x,
                  const RmsNorm& norm, Activations& out) {
  launch_norm(stream, y.rows,
              {y, accumulate ? x : nullptr, x, nullptr, out.width, norm, view_of(out)});
}

void add_rms_norm_aux(Stream& stream, const SplitKSums& y, float* x, const RmsNorm& norm,
                      Activations& out, const AuxHiddenSlot& aux) {
  if (out.width > 2 * kBlockColumns || out.width == aux.out->width) {
    add_rms_norm(stream, y, true, x, norm, out);
    return store_activations(stream, x, y.rows, out.width, aux.scale, *aux.out, aux.column);
  }
  const AuxColumns columns{view_of(*aux.out), aux.column, aux.scale};
  launch_norm<true>(stream, y.rows, {y, x, x, nullptr, out.width, norm, view_of(out), columns});
}

void store_activations(Stream& stream, const float* x, int rows, int width, float scale,
                       Activations& out, int column) {
  stream.launch(convert_kernel, {dim3(rows), row_threads(width)},
                {x, nullptr, width, {view_of(out), column, scale}, width == out.width});
}

}  // namespace draftline::cuda
