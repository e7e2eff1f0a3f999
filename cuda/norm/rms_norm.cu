// The fused residual add and RMSNorm, and plain conversion to matmul inputs. The residual x is fp32
// [rows][width], and y is a matmul's split-K sums. The output is fp16, with a scale for each row
// (common/row_scale.cuh). A block or a cluster takes a row.
#include "cuda/common/mbarrier.cuh"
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

  template <int N>
  __device__ __forceinline__ void store(int row, int column, Vec<N> x) const {
    constexpr float kLargest = 65504;
    x = x * scale;
#pragma unroll
    for (float& value : x.v) {
      if (isfinite(value)) value = fminf(fmaxf(value, -kLargest), kLargest);
    }
    x.store(out, row, first_column + column);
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
  AuxColumns aux;  // if set, it also gets x + y

  __device__ __forceinline__ size_t start(int row) const {
    return static_cast<size_t>(select ? select[row] : row) * width;
  }
  __device__ __forceinline__ Vec8 residual(size_t start, int column) const {
    return x ? Vec8::load(x + start + column) : Vec8{};
  }
};

// A row is cut into segments of a Vec4 for each lane of a warp. Their sums of squares are added in
// one order, whichever warps and blocks computed them.
constexpr int kSegmentColumns = 4 * kWarp, kMaxSegments = 2 * kWarp;
constexpr int kMaxCluster = 8, kClusterWarps = 4;  // blocks, and the warps that each should have
constexpr int kMaxClusteredRows = 32;

// Gives every block of a row the sums of all its segments.
template <bool Clustered>
struct SegmentSums {
  float2 sums[kMaxSegments];
  uint64_t barrier;

  // Called by all threads, before the PDL wait.
  __device__ __forceinline__ void init(int segments) {
    if constexpr (Clustered) {
      if (threadIdx.x == 0) {
        mbarrier_init(shared_address(&barrier), 1);
        mbarrier_arrive_expect_tx(shared_address(&barrier), segments * sizeof(float2));
      }
      barrier_cluster();
    }
  }

  // Called by a warp, with each lane's part of the segment's sums.
  __device__ __forceinline__ void put(int segment, float2 part) {
    const int lane = threadIdx.x % kWarp;
    const float2 sum = warp_reduce(part, Sum{});
    if constexpr (Clustered) {
      if (lane < gridDim.z)
        st_async(lane, shared_address(sums + segment), sum, shared_address(&barrier));
    } else if (lane == 0) {
      sums[segment] = sum;
    }
  }

  __device__ __forceinline__ float2 total(int segments) {
    const int lane = threadIdx.x % kWarp;
    Clustered ? mbarrier_wait(shared_address(&barrier), 0) : __syncthreads();
    const auto of = [&](int segment) { return segment < segments ? sums[segment] : float2{}; };
    return warp_reduce(Sum{}(of(lane), of(kWarp + lane)), Sum{});
  }
};

// A warp keeps `Held` segments in registers, and has the loads of `InFlight` splits in flight
// together. A kernel that is bound to more threads than it gets must make do with fewer registers.
template <int Held, int InFlight, int Threads, bool Clustered = false>
__global__ void __launch_bounds__(Threads, 1) rms_norm_kernel(NormArguments a) {
  __shared__ SegmentSums<Clustered> segment_sums;
  griddepcontrol_launch_dependents();
  const int row = blockIdx.x, thread = blockIdx.z * blockDim.x + threadIdx.x;
  const int segments = gridDim.z * blockDim.x / kWarp * Held;
  const int first_segment = thread / kWarp * Held;
  const int first = first_segment * kSegmentColumns + 4 * (thread % kWarp);
  const int columns_left = computed_now(a.width - first);
  const auto within = [&](int i) { return i * kSegmentColumns < columns_left; };
  Vec4 weights[Held] = {}, x[Held] = {};
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    if (within(i)) weights[i] = Vec4::load(a.norm.weight + first + i * kSegmentColumns);
  }
  segment_sums.init(segments);
  const float* y = computed_now(a.y.at(0, row, first));
  const int stride = a.y.rows * a.y.columns;
  const int out = computed_now(a.out.offset(row, first));
  int start = computed_now(row * a.width + first);
  griddepcontrol_wait();

  if (a.select) start = a.select[row] * a.width + first;
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    if (a.x && within(i)) x[i] = Vec4::load(a.x + start + i * kSegmentColumns);
  }
  Vec4 sums[Held] = {};
#pragma unroll 1
  for (int left = a.y.splits; left > 0; left -= InFlight) {
    Vec4 parts[InFlight][Held] = {};
#pragma unroll
    for (int split = 0; split < InFlight; ++split, y += stride) {
#pragma unroll
      for (int i = 0; i < Held; ++i) {
        if (split < left && within(i)) parts[split][i] = Vec4::load(y + i * kSegmentColumns);
      }
    }
#pragma unroll
    for (int i = 0; i < InFlight * Held; ++i) sums[i % Held].add(1, parts[i / Held][i % Held]);
  }
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    x[i].add(1, sums[i]);
    segment_sums.put(first_segment + i, {sum_of_squares(x[i]), sum_of_squares(x[i] * weights[i])});
  }
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    if (a.sum && within(i)) x[i].store(a.sum + start + i * kSegmentColumns);
  }
  const NormalizedRow normalized(segment_sums.total(segments), a.width, a.norm.epsilon);
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    if (within(i))
      (x[i] * normalized.factor * weights[i]).store(a.out, out + i * a.out.max_rows * kTileInputs);
  }
  if (thread == 0) a.out.bounds[row] = normalized.bound;
#pragma unroll
  for (int i = 0; a.aux.out.values && i < Held; ++i) {
    if (within(i)) a.aux.store(row, first + i * kSegmentColumns, x[i]);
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
    (x * factor * Vec8::load(a.norm.weight + column)).store(a.out, row, column);
  }
}

void launch_norm(Stream& stream, int rows, const NormArguments& a) {
  const int segments = ceil_div(a.width, kSegmentColumns);
  if (segments > kMaxSegments) {
    return stream.launch(wide_rms_norm_kernel, {dim3(rows), kMaxRowThreads}, a);
  }
  const auto launch = [&](auto kernel, int held, unsigned cluster = 1) {
    const int warps = ceil_div<int>(segments, held * cluster);
    stream.launch(
        kernel, {.grid = dim3(rows, 1, cluster), .threads = warps * kWarp, .cluster = cluster}, a);
  };
  if (rows > stream.device().multiProcessorCount) return launch(rms_norm_kernel<4, 2, 640>, 4);
  // One SM takes about a microsecond to load a wide row's splits, so a cluster shares them.
  const int cluster = std::min(kMaxCluster, ceil_div(segments, kClusterWarps));
  if (stream.hopper() && segments > 2 * kClusterWarps && rows <= kMaxClusteredRows) {
    return launch(rms_norm_kernel<1, 10, 768, true>, 1, cluster);
  }
  if (segments <= 16) return launch(rms_norm_kernel<1, 10, 768>, 1);
  if (segments <= 32) return launch(rms_norm_kernel<2, 5, 512>, 2);
  launch(rms_norm_kernel<4, 4, 512>, 4);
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
  if (out.width > kMaxSegments * kSegmentColumns || out.width == aux.out->width) {
    add_rms_norm(stream, y, true, x, norm, out);
    return store_activations(stream, x, y.rows, out.width, aux.scale, *aux.out, aux.column);
  }
  const AuxColumns columns{view_of(*aux.out), aux.column, aux.scale};
  launch_norm(stream, y.rows, {y, x, x, nullptr, out.width, norm, view_of(out), columns});
}

void store_activations(Stream& stream, const float* x, int rows, int width, float scale,
                       Activations& out, int column) {
  stream.launch(convert_kernel, {dim3(rows), row_threads(width)},
                {x, nullptr, width, {view_of(out), column, scale}, width == out.width});
}

}  // namespace draftline::cuda
