// DeepSeek-V4's hyper-connection (ops/hyper.h), in fp32. It updates the residual streams,
// [rows][kStreams][width], and writes the next sublayer's input. One SM cannot read the weights
// quickly enough, so there are two kernels: the first cuts the streams by column and computes
// partial logits, and the second adds those up for each row and mixes the streams.
#include <algorithm>

#include "cuda/deepseek/hyper.h"
#include "cuda/gemm/matmul.h"
#include "cuda/norm/row.cuh"

namespace draftline::cuda {
namespace {

// Sinkhorn's iterations divide some forty times in a row, at a dozen instructions each if exact.
struct FastMath {
  __host__ __device__ __forceinline__ static float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    return rcp_approx(x);
#else
    return 1 / x;
#endif
  }
};

constexpr int kUpdateWarps = 8;
constexpr int kUpdateRows = 32;            // rows for each block
constexpr int kValues = kStreams * kWarp;  // values of one row in each block
constexpr int kMergeWarps = 16;

struct ConnectArguments {
  SplitKSums y;
  bool embedding;
  ResidualStreams streams;
  HyperConnection next;
  int width;
  ActivationsView out;
  float* mean;
};

// A block takes 32 columns of every stream, and a warp one row at a time. The warp adds the
// sublayer's output to the streams, and then writes partial sums over its columns to the same 32
// columns of `work`: lane i < kHyperLogits the dot product with row i of the weights, and the other
// lanes the sum of squares.
__global__ void __launch_bounds__(kUpdateWarps* kWarp) update_streams_kernel(ConnectArguments a) {
  __shared__ float weights[kValues][kHyperLogits + 1];  // padded, against bank conflicts
  __shared__ __align__(16) float values[kUpdateWarps][kValues];
  griddepcontrol_launch_dependents();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int column = blockIdx.x * kWarp + lane;
  float loaded[kHyperLogits * kStreams / kUpdateWarps];
#pragma unroll
  for (int i = 0; i < kHyperLogits * kStreams / kUpdateWarps; ++i) {
    const int line = i * kUpdateWarps + warp;  // logit * kStreams + stream
    loaded[i] = line < a.next.logits() * kStreams ? a.next.weights[line * a.width + column] : 0;
  }
#pragma unroll
  for (int i = 0; i < kHyperLogits * kStreams / kUpdateWarps; ++i) {
    const int line = i * kUpdateWarps + warp;
    weights[line % kStreams * kWarp + lane][line / kStreams] = loaded[i];
  }
  __syncthreads();
  griddepcontrol_wait();

  const int end = min(a.y.rows, (blockIdx.y + 1) * kUpdateRows);
#pragma unroll 1
  for (int row = blockIdx.y * kUpdateRows + warp; row < end; row += kUpdateWarps) {
    const size_t at = static_cast<size_t>(row) * a.width + column;
    float* x = a.streams.x + static_cast<size_t>(row) * kStreams * a.width + column;
    const MixingWeights mixing_weights = a.streams.mixing[row];
    const float before[kStreams] = {x[0], x[a.width], x[2 * a.width], x[3 * a.width]};
    const float y = sum_splits(a.y, row, column);
    float sum = 0;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const float value = a.embedding ? y : mixing_weights.next(stream, before, y);
      sum += x[stream * a.width] = values[warp][stream * kWarp + lane] = value;
    }
    if (a.mean) a.mean[at] = sum / kStreams;
    __syncwarp();

    float dots[4] = {};
#pragma unroll 8
    for (int i = 0; i < kValues; i += 4) {
      const Vec4 four = Vec4::load(&values[warp][i]);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        dots[e] = fmaf(four.v[e], lane < kHyperLogits ? weights[i + e][lane] : four.v[e], dots[e]);
      }
    }
    a.streams.work[at] = (dots[0] + dots[1]) + (dots[2] + dots[3]);
    __syncwarp();
  }
}

// A row's first block makes the sublayer's input. Meanwhile a second, if there is one, runs
// Sinkhorn's iterations, which take as long.
__global__ void __launch_bounds__(kMergeWarps* kWarp, 2) merge_streams_kernel(ConnectArguments a) {
  __shared__ float sums[kMergeWarps][kWarp];
  constexpr int kThreads = kMergeWarps * kWarp;
  griddepcontrol_launch_dependents();
  const HyperConnection& next = a.next;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = blockIdx.x;
  const size_t start = static_cast<size_t>(row) * a.width;
  const bool used = lane < next.logits();
  const float scale = used ? next.scale(lane) : 0, base = used ? next.base[lane] : 0;
  for (int column = 8 * threadIdx.x; column < a.width; column += 8 * kThreads) {
    prefetch_l2(next.norm.weight + column);
  }
  griddepcontrol_wait();

  float dot = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < a.width; first += 8 * kThreads) {
    float parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      parts[i] = first + i * kThreads < a.width ? a.streams.work[start + first + i * kThreads] : 0;
    }
#pragma unroll
    for (const float part : parts) dot += part;
  }
  sums[warp][lane] = dot;
  __syncthreads();
  dot = 0;
#pragma unroll
  for (const auto& each : sums) dot += each[lane];
  const float all_squares = __shfl_sync(kAllLanes, dot, kHyperLogits);
  const float logit =
      fmaf(dot * inverse_rms(all_squares, kStreams * a.width, next.norm.epsilon), scale, base);

  if (blockIdx.y == 1) {
    if (warp > 0) return;
    float logits[kHyperLogits];
#pragma unroll
    for (int i = 0; i < kHyperLogits; ++i) logits[i] = __shfl_sync(kAllLanes, logit, i);
    if (lane == 0) a.streams.mixing[row] = next.mixing_weights<FastMath>(logits);
    return;
  }

  float pre[kStreams];
  float2 squares{};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) pre[i] = __shfl_sync(kAllLanes, next.pre<FastMath>(logit), i);
  // A thread takes 8 columns at a time, and up to a width of 4096 they stay in its registers.
  const auto merged = [&](int column) {
    Vec4 sum{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      sum.add(pre[i], Vec4::load(a.streams.x + kStreams * start + i * a.width + column));
    }
    return sum;
  };
  Vec4 low{}, high{};
  int column = 8 * threadIdx.x;
#pragma unroll 1
  for (; column < a.width; column += 8 * kThreads) {
    low = merged(column), high = merged(column + 4);
    low.store(a.streams.input + start + column);
    high.store(a.streams.input + start + column + 4);
    squares.x += sum_of_squares(low) + sum_of_squares(high);
    squares.y += sum_of_squares(low * Vec4::load(next.norm.weight + column)) +
                 sum_of_squares(high * Vec4::load(next.norm.weight + column + 4));
  }
  const float factor = begin_normalized_row(squares, a.width, next.norm.epsilon, a.out, row);
#pragma unroll 1
  for (column -= 8 * kThreads; column >= 0; column -= 8 * kThreads) {
    if (column + 8 * kThreads < a.width) low = merged(column), high = merged(column + 4);
    low = low * factor * Vec4::load(next.norm.weight + column);
    high = high * factor * Vec4::load(next.norm.weight + column + 4);
    low.store(a.out, row, column);
    high.store(a.out, row, column + 4);
  }
}

class CudaHyperOps final : public HyperOps {
 public:
  explicit CudaHyperOps(Stream& stream) : stream_(stream) {}

  void connect(const SublayerOutput& y, const ResidualStreams& streams, const HyperConnection& next,
               int rows, Activations& out, float* mean) override {
    const SplitKSums result = y.values
                                  ? SplitKSums{const_cast<float*>(y.values), 1, rows, out.width}
                                  : matmul_split_k(stream_, *y.in, rows, {Linear{y.weight}});
    const ConnectArguments a{result, y.embedding, streams, next, out.width, view_of(out), mean};
    stream_.launch(update_streams_kernel,
                   {dim3(out.width / kWarp, ceil_div(rows, kUpdateRows)), kUpdateWarps * kWarp}, a);
    stream_.launch(merge_streams_kernel,
                   {dim3(rows, next.iterations > 0 ? 2 : 1), kMergeWarps * kWarp}, a);
  }

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<HyperOps> make_hyper_ops(Stream& stream) {
  return std::make_unique<CudaHyperOps>(stream);
}

}  // namespace draftline::cuda
