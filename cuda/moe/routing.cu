// A router's product, in single precision, and the choice of experts that follows from it.
#include <algorithm>
#include <vector>

#include "cuda/common/layout.h"
#include "cuda/common/ptx.cuh"
#include "cuda/moe/routing.h"

namespace draftline::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSplitInputs = kWarps * kWarp;
constexpr int kMaxRowBlocks = 8;                  // further rows reuse a block's weights
constexpr int kMaxOutputs = kMaxExperts + kWarp;  // with the shared expert's, in whole warps

// Floats, [input][output], padded with zeros to whole splits and warps.
struct RouterWeight final : Weight {
  using Weight::Weight;
  Memory memory;

  int splits() const { return ceil_div(inputs, kSplitInputs); }
  int columns() const { return round_up(outputs, kWarp); }
};

const RouterWeight& weight_of(const Moe& moe) {
  return static_cast<const RouterWeight&>(*moe.router.weight);
}

struct RouteArguments {
  Router router;
  const float* matrix;
  const float* x;
  const int32_t* tokens;
  int width;
  int experts;
  int outputs;
  Partials logits;  // not yet divided by the row's root mean square
  Routes routes;
};

// A block takes 32 outputs of one split. A lane keeps one output's weights for its warp's 32 inputs
// in registers, from before the previous kernel has ended.
__global__ void __launch_bounds__(kSplitInputs, 4) logits_kernel(RouteArguments a) {
  constexpr int kRows = kWarps;
  __shared__ __align__(16) float inputs[kWarps][kRows][kWarp];
  __shared__ float sums[kWarps][kRows][kWarp];
  release_next();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int output = blockIdx.x * kWarp + lane, input = blockIdx.y * kSplitInputs + threadIdx.x;
  float weights[kWarp];
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    weights[i] = a.matrix[(input - lane + i) * a.logits.columns + output];
  }
  const float gain = input < a.width ? a.router.norm.weight[input] : 0;
  await_previous();
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
    for (int e = threadIdx.x; e < kMaxExperts; e += kSplitInputs) a.routes.counts[e] = 0;
  }

#pragma unroll 1
  for (int first = blockIdx.z * kRows; first < a.logits.rows; first += gridDim.z * kRows) {
    const int rows = min(a.logits.rows - first, kRows);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool real = r < rows && input < a.width;
      inputs[warp][r][lane] = (real ? a.x[(first + r) * a.width + input] : 0) * gain;
    }
    __syncthreads();  // and the last round's sums have been read
#pragma unroll 2
    for (int r = 0; r < rows; ++r) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kWarp; ++i) sum = fmaf(weights[i], inputs[warp][r][i], sum);
      sums[warp][r][lane] = sum;
    }
    __syncthreads();
    if (warp < rows) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += sums[w][warp][lane];
      *a.logits.at(blockIdx.y, first + warp, output) = sum;
    }
  }
}

__device__ __forceinline__ int count_greater(const uint64_t* keys, int count, uint64_t key) {
  int greater = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) greater += keys[i] > key;
  return greater;
}

// A block takes a row, and a thread an expert. An expert's rank is the number of greater keys:
// first in its warp, and then, if it is still in the running, among the best of every warp.
__global__ void __launch_bounds__(kMaxOutputs, 3) choose_kernel(RouteArguments a) {
  __shared__ float slots[kWarp], router_scores[kMaxOutputs], chosen_scores[kMaxExpertsPerToken];
  __shared__ uint64_t keys[kMaxOutputs], finalists[kMaxOutputs / kWarp * kMaxExpertsPerToken];
  __shared__ int chosen[kMaxExpertsPerToken];
  release_next();
  const int row = blockIdx.x, e = threadIdx.x, warp = e / kWarp, lane = e % kWarp;
  const int top_k = a.router.top_k;
  if (lane < top_k) finalists[warp * top_k + lane] = 0;
  await_previous();

  float logit = 0, squares = 0;
#pragma unroll 8
  for (int split = 0; split < a.logits.splits; ++split) logit += *a.logits.at(split, row, e);
  const auto* x = reinterpret_cast<const float4*>(a.x + row * a.width);
#pragma unroll 2
  for (int i = e; i < a.width / 4; i += blockDim.x) {
    const float4 v = x[i];
    squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
  }
  logit *= rsqrtf(reduce_block(squares, slots, Sum{}) / a.width + a.router.norm.epsilon);
  if (e == a.outputs - 1) {
    *a.routes.weight(Visit::of(row, top_k)) = e == a.experts ? 1 / (1 + expf(-logit)) : 1;
  }
  router_scores[e] = a.router.score(logit);

  if (a.router.table) {
    if (e < top_k) chosen[e] = a.router.table[static_cast<size_t>(a.tokens[row]) * top_k + e];
  } else {
    const uint64_t key = keys[e] = e < a.experts ? a.router.key(e, router_scores[e]) : 0;
    __syncwarp();
    int rank = e < a.experts ? count_greater(keys + warp * kWarp, kWarp, key) : top_k;
    if (rank < top_k) finalists[warp * top_k + rank] = key;
    __syncthreads();
    if (rank < top_k) rank = count_greater(finalists, blockDim.x / kWarp * top_k, key);
    if (rank < top_k) chosen[rank] = e;
  }
  __syncthreads();

  if (warp > 0) return;
  if (e < top_k) chosen_scores[e] = router_scores[chosen[e]];
  __syncwarp();
  if (e >= top_k) return;
  const int expert = chosen[e];
  const uint32_t place = atomicAdd(&a.routes.counts[expert], 1);
  *a.routes.weight(Visit::of(row, e)) = a.router.routing_weight(chosen_scores, e, expert);
  a.routes.visits_to(expert)[place] = Visit::of(row, e).code;
}

// Where each array starts, after the counts.
struct Offsets {
  Offsets(const Moe& moe, size_t rows)
      : weights(logits + sizeof(float) * weight_of(moe).splits() * rows * weight_of(moe).columns()),
        visits(weights + sizeof(float) * (moe.router.top_k + 1) * rows),
        // A table may send a row to one expert many times.
        end(visits + sizeof(uint16_t) * moe.routed.count * rows * moe.router.top_k) {}

  size_t logits = sizeof(uint32_t) * kMaxExperts;
  size_t weights, visits, end;
};

}  // namespace

std::unique_ptr<Weight> load_router(Stream& stream, std::span<const float> matrix, int inputs) {
  auto weight = std::make_unique<RouterWeight>(static_cast<int>(matrix.size() / inputs), inputs);
  const size_t columns = weight->columns();
  std::vector<float> transposed(columns * weight->splits() * kSplitInputs);
  for (size_t i = 0; i < matrix.size(); ++i) {
    transposed[i % inputs * columns + i / inputs] = matrix[i];
  }
  weight->memory = stream.allocate(sizeof(float) * transposed.size());
  stream.upload(weight->memory.get(), transposed.data(), sizeof(float) * transposed.size());
  return weight;
}

size_t routing_bytes(const Moe& moe, int rows) { return Offsets(moe, rows).end; }

Routes route(Stream& stream, const Moe& moe, const MoeInput& in, std::byte* space) {
  const RouterWeight& weight = weight_of(moe);
  const Offsets at(moe, in.rows);
  const RouteArguments arguments{
      .router = moe.router,
      .matrix = reinterpret_cast<const float*>(weight.memory.get()),
      .x = in.x,
      .tokens = in.tokens,
      .width = weight.inputs,
      .experts = moe.routed.count,
      .outputs = weight.outputs,
      .logits = {reinterpret_cast<float*>(space + at.logits), weight.splits(), in.rows,
                 weight.columns()},
      .routes = {reinterpret_cast<uint32_t*>(space), reinterpret_cast<float*>(space + at.weights),
                 reinterpret_cast<uint16_t*>(space + at.visits), in.rows, moe.router.top_k}};
  const int row_blocks = std::min(ceil_div(in.rows, kWarps), kMaxRowBlocks);
  stream.launch(logits_kernel,
                {dim3(weight.columns() / kWarp, weight.splits(), row_blocks), kSplitInputs},
                arguments);
  stream.launch(choose_kernel, {dim3(in.rows), weight.columns()}, arguments);
  return arguments.routes;
}

}  // namespace draftline::cuda
