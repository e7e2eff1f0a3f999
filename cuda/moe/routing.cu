// The router's matmul and its top-k. A rounding error can change which expert is chosen, so the
// router reads the residual stream itself and works in fp32.
#include <algorithm>
#include <vector>

#include "cuda/common/layout.h"
#include "cuda/moe/routing.h"
#include "cuda/norm/row.cuh"

namespace draftline::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSplitInputs = kWarps * kWarp;
constexpr int kMaxRowBlocks = 8;                  // further rows reuse a block's weights
constexpr int kMaxOutputs = kMaxExperts + kWarp;  // with the shared expert's, in whole warps

int splits_of(int inputs) { return ceil_div(inputs, kSplitInputs); }
int columns_of(int outputs) { return round_up(outputs, kWarp); }

// fp32 [input][output], padded with zeros to whole splits and warps.
struct RouterWeight final : Weight {
  using Weight::Weight;
  Memory memory;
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
  SplitKSums logits;  // not yet divided by the row's root mean square
  Routes routes;
};

// A block takes 32 outputs of one split of K. Before the PDL wait, a lane loads one output's
// weights for its warp's 32 inputs into registers.
__global__ void __launch_bounds__(kSplitInputs, 4) router_logits_kernel(RouteArguments a) {
  constexpr int kRows = kWarps;
  __shared__ __align__(16) float inputs[kWarps][kRows][kWarp];
  __shared__ float sums[kWarps][kRows][kWarp];
  griddepcontrol_launch_dependents();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int output = blockIdx.x * kWarp + lane, input = blockIdx.y * kSplitInputs + threadIdx.x;
  float weights[kWarp];
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    weights[i] = a.matrix[(input - lane + i) * a.logits.columns + output];
  }
  const float norm_weight = input < a.width ? a.router.norm.weight[input] : 0;
  griddepcontrol_wait();
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
    for (int e = threadIdx.x; e < kMaxExperts; e += kSplitInputs) a.routes.counts[e] = 0;
  }

#pragma unroll 1
  for (int first = blockIdx.z * kRows; first < a.logits.rows; first += gridDim.z * kRows) {
    const int rows = min(a.logits.rows - first, kRows);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool valid = r < rows && input < a.width;
      inputs[warp][r][lane] = (valid ? a.x[(first + r) * a.width + input] : 0) * norm_weight;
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

// A block takes a row, and a thread an expert. An expert's rank is the number of greater keys. It
// is counted within the warp first, and then among the top-k of all the warps.
__global__ void __launch_bounds__(kMaxOutputs, 3) router_top_k_kernel(RouteArguments a) {
  __shared__ float slots[kWarp], router_scores[kMaxOutputs], chosen_scores[kMaxExpertsPerToken];
  __shared__ uint64_t keys[kMaxOutputs], finalists[kMaxOutputs / kWarp * kMaxExpertsPerToken];
  __shared__ int chosen[kMaxExpertsPerToken];
  griddepcontrol_launch_dependents();
  const int row = blockIdx.x, e = threadIdx.x, warp = e / kWarp, lane = e % kWarp;
  const int top_k = a.router.top_k;
  if (lane < top_k) finalists[warp * top_k + lane] = 0;
  for (const float* each : {a.router.logit_bias, a.router.bias, a.router.expert_scales}) {
    if (each && e < a.experts) prefetch_l2(each + e);
  }
  griddepcontrol_wait();

  float logit = 0, squares = 0;
#pragma unroll 8
  for (int split = 0; e < a.outputs && split < a.logits.splits; ++split)
    logit += *a.logits.at(split, row, e);
  const auto* x = reinterpret_cast<const float4*>(a.x + row * a.width);
#pragma unroll 2
  for (int i = e; i < a.width / 4; i += blockDim.x) {
    const float4 v = x[i];
    squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
  }
  logit *= inverse_rms(block_reduce(squares, slots, Sum{}), a.width, a.router.norm.epsilon);
  if (e == a.outputs - 1) {
    *a.routes.weight(Assignment::of(row, top_k)) = e == a.experts ? 1 / (1 + expf(-logit)) : 1;
  }
  router_scores[e] = a.router.score(e < a.experts ? a.router.biased_logit(e, logit) : logit);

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
  const uint32_t position = atomicAdd(&a.routes.counts[expert], 1);
  *a.routes.weight(Assignment::of(row, e)) = a.router.routing_weight(chosen_scores, e, expert);
  a.routes.assigned_to(expert)[position] = Assignment::of(row, e).code;
}

// Where each array starts in the workspace, after the counts.
struct Offsets {
  // The router may have one more output than there are experts, for the shared expert's gate.
  Offsets(const Moe& moe, int inputs, size_t rows)
      : weights(logits +
                sizeof(float) * splits_of(inputs) * rows * columns_of(moe.routed.count + 1)),
        assignments(weights + sizeof(float) * (moe.router.top_k + 1) * rows),
        // Hash routing may send a row to one expert many times.
        end(assignments + sizeof(uint16_t) * moe.routed.count * rows * moe.router.top_k) {}

  size_t logits = sizeof(uint32_t) * kMaxExperts;
  size_t weights, assignments, end;
};

}  // namespace

std::unique_ptr<Weight> load_router(Stream& stream, std::span<const float> matrix, int inputs) {
  auto weight = std::make_unique<RouterWeight>(static_cast<int>(matrix.size() / inputs), inputs);
  const size_t columns = columns_of(weight->outputs);
  std::vector<float> transposed(columns * splits_of(inputs) * kSplitInputs);
  for (size_t i = 0; i < matrix.size(); ++i) {
    transposed[i % inputs * columns + i / inputs] = matrix[i];
  }
  weight->memory = stream.allocate(sizeof(float) * transposed.size());
  stream.upload(weight->memory.get(), transposed.data(), sizeof(float) * transposed.size());
  return weight;
}

size_t routing_bytes(const Moe& moe, int hidden_size, int rows) {
  return Offsets(moe, hidden_size, rows).end;
}

Routes route(Stream& stream, const Moe& moe, const MoeInput& in, std::byte* workspace) {
  const RouterWeight& weight = weight_of(moe);
  const Offsets at(moe, weight.inputs, in.rows);
  const int splits = splits_of(weight.inputs), columns = columns_of(weight.outputs);
  const RouteArguments arguments{
      .router = moe.router,
      .matrix = reinterpret_cast<const float*>(weight.memory.get()),
      .x = in.x,
      .tokens = in.tokens,
      .width = weight.inputs,
      .experts = moe.routed.count,
      .outputs = weight.outputs,
      .logits = {reinterpret_cast<float*>(workspace + at.logits), splits, in.rows, columns},
      .routes = {
          reinterpret_cast<uint32_t*>(workspace), reinterpret_cast<float*>(workspace + at.weights),
          reinterpret_cast<uint16_t*>(workspace + at.assignments), in.rows, moe.router.top_k}};
  const int row_blocks = std::min(ceil_div(in.rows, kWarps), kMaxRowBlocks);
  stream.launch(router_logits_kernel, {dim3(columns / kWarp, splits, row_blocks), kSplitInputs},
                arguments);
  // With few experts, the further threads help with the sum of squares.
  stream.launch(router_top_k_kernel, {dim3(in.rows), std::max(columns, kSplitInputs)}, arguments);
  return arguments.routes;
}

}  // namespace draftline::cuda
