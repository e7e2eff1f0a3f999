// A hyper-connection is two kernels. Its weights are too many for one multiprocessor to read in the
// time that there is, so the first kernel cuts the streams by column, and the second, by row, adds
// up what those blocks found. All of it is in single precision.
#include <algorithm>

#include "cuda/common/split_k.cuh"
#include "cuda/common/vec4.cuh"
#include "cuda/deepseek/hyper.h"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

// An exact division is a dozen instructions.
struct FastMath {
  __host__ __device__ __forceinline__ static float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
#else
    return 1 / x;
#endif
  }
};

constexpr int kAdvanceWarps = 8;
constexpr int kAdvanceRows = 32;           // of a block
constexpr int kValues = kStreams * kWarp;  // of a row, in a block
constexpr int kMergeWarps = 16;

struct ConnectArguments {
  Partials y;
  bool embedding;
  ResidualStreams streams;
  HyperConnection next;
  int width;
  RowsView out;
  float* mean;
};

// A block has 32 columns of every stream, and a warp one row of those. In their place in `work` it
// leaves their products with each row of weights, then with themselves.
__global__ void __launch_bounds__(kAdvanceWarps* kWarp) advance_kernel(ConnectArguments a) {
  __shared__ float weights[kValues][kHyperLogits + 1];  // padded, against bank conflicts
  __shared__ __align__(16) float values[kAdvanceWarps][kValues];
  release_next();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int column = blockIdx.x * kWarp + lane;
  float loaded[kHyperLogits * kStreams / kAdvanceWarps];
#pragma unroll
  for (int i = 0; i < kHyperLogits * kStreams / kAdvanceWarps; ++i) {
    const int line = i * kAdvanceWarps + warp;  // logit * kStreams + stream
    loaded[i] = line < a.next.logits() * kStreams ? a.next.weights[line * a.width + column] : 0;
  }
#pragma unroll
  for (int i = 0; i < kHyperLogits * kStreams / kAdvanceWarps; ++i) {
    const int line = i * kAdvanceWarps + warp;
    weights[line % kStreams * kWarp + lane][line / kStreams] = loaded[i];
  }
  __syncthreads();
  await_previous();

  const int end = min(a.y.rows, (blockIdx.y + 1) * kAdvanceRows);
#pragma unroll 1
  for (int row = blockIdx.y * kAdvanceRows + warp; row < end; row += kAdvanceWarps) {
    const size_t at = static_cast<size_t>(row) * a.width + column;
    float* x = a.streams.x + static_cast<size_t>(row) * kStreams * a.width + column;
    const MixingWeights mixing_weights = a.streams.mixing[row];
    const float before[kStreams] = {x[0], x[a.width], x[2 * a.width], x[3 * a.width]};
    const float y = total(a.y, row, column);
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
      const Quad quad = Quad::load(&values[warp][i]);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        dots[e] = fmaf(quad.v[e], lane < kHyperLogits ? weights[i + e][lane] : quad.v[e], dots[e]);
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
  __shared__ float slots[kWarp];
  constexpr int kThreads = kMergeWarps * kWarp;
  release_next();
  const HyperConnection& next = a.next;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = blockIdx.x;
  const size_t start = static_cast<size_t>(row) * a.width;
  const bool used = lane < next.logits();
  const float scale = used ? next.scale(lane) : 0, base = used ? next.base[lane] : 0;
  for (int column = 8 * threadIdx.x; column < a.width; column += 8 * kThreads) {
    prefetch_l2(next.norm.weight + column);
  }
  await_previous();

  float product = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < a.width; first += 8 * kThreads) {
    float parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      parts[i] = first + i * kThreads < a.width ? a.streams.work[start + first + i * kThreads] : 0;
    }
#pragma unroll
    for (const float part : parts) product += part;
  }
  sums[warp][lane] = product;
  __syncthreads();
  product = 0;
#pragma unroll
  for (const auto& each : sums) product += each[lane];
  const float mean_square = __shfl_sync(kAllLanes, product, kHyperLogits) / (kStreams * a.width);
  const float logit = fmaf(product * rsqrtf(mean_square + next.norm.epsilon), scale, base);

  if (blockIdx.y == 1) {
    if (warp > 0) return;
    float logits[kHyperLogits];
#pragma unroll
    for (int i = 0; i < kHyperLogits; ++i) logits[i] = __shfl_sync(kAllLanes, logit, i);
    if (lane == 0) a.streams.mixing[row] = next.mixing_weights<FastMath>(logits);
    return;
  }

  float shares[kStreams], squares = 0;
#pragma unroll
  for (int i = 0; i < kStreams; ++i)
    shares[i] = __shfl_sync(kAllLanes, next.pre<FastMath>(logit), i);
  // A thread takes two quads at a time, and up to a width of 4096 they stay in its registers.
  const auto merged = [&](int column) {
    Quad sum{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      sum.add(shares[i], Quad::load(a.streams.x + kStreams * start + i * a.width + column));
    }
    return sum;
  };
  Quad low{}, high{};
  int column = 8 * threadIdx.x;
#pragma unroll 1
  for (; column < a.width; column += 8 * kThreads) {
    low = merged(column), high = merged(column + 4);
    low.store(a.streams.input + start + column);
    high.store(a.streams.input + start + column + 4);
    squares += low.squares() + high.squares();
  }
  const float factor = rsqrtf(reduce_block(squares, slots, Sum{}) / a.width + next.norm.epsilon);
#pragma unroll 1
  for (column -= 8 * kThreads; column >= 0; column -= 8 * kThreads) {
    if (column + 8 * kThreads < a.width) low = merged(column), high = merged(column + 4);
    low = low.scaled(factor, Quad::load(next.norm.weight + column));
    high = high.scaled(factor, Quad::load(next.norm.weight + column + 4));
    low.store(a.out.at(row, column));
    high.store(a.out.at(row, column + 4));
  }
}

class CudaHyperOps final : public HyperOps {
 public:
  explicit CudaHyperOps(Stream& stream) : stream_(stream) {}

  void connect(const SublayerOutput& y, const ResidualStreams& streams, const HyperConnection& next,
               int rows, Activations& out, float* mean) override {
    const Partials result = y.values ? Partials{const_cast<float*>(y.values), 1, rows, out.width}
                                     : multiply_split(stream_, *y.in, rows, {Linear{y.weight}});
    const ConnectArguments a{result, y.embedding, streams, next, out.width, view_of(out), mean};
    stream_.launch(advance_kernel,
                   {dim3(out.width / kWarp, ceil_div(rows, kAdvanceRows)), kAdvanceWarps * kWarp},
                   a);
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
