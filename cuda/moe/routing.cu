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
constexpr int kMaxOutputs = kMaxExperts + kWarp;  // with the shared expert's, in whole warps
// From this many rows, a lane takes two outputs, which halves the reads of shared memory.
constexpr int kManyRows = 64;

template <int Each>
constexpr int kBlocksPerSm = Each == 1 ? 3 : 2;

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
  // Not yet divided by the row's root mean square. The last 32 columns each have its sum of
  // squares.
  SplitKSums logits;
  Routes routes;
};

// A block takes `Each` runs of 32 outputs, in one split of K. Before the PDL wait, a lane loads its
// outputs' weights for its warp's 32 inputs into registers.
template <int Each>
__global__ void __launch_bounds__(kSplitInputs, kBlocksPerSm<Each>)
    router_logits_kernel(RouteArguments a) {
  constexpr int kRows = kWarps;
  __shared__ __align__(16) float inputs[kWarps][kRows][kWarp];
  __shared__ float sums[Each][kWarps][kRows][kWarp];
  griddepcontrol_launch_dependents();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int outputs = a.logits.columns - kWarp, input = blockIdx.y * kSplitInputs + threadIdx.x;
  const bool sums_squares = blockIdx.x + 1 == gridDim.x;
  const int output = (sums_squares ? outputs : blockIdx.x * Each * kWarp) + lane;
  float weights[Each][kWarp];
#pragma unroll
  for (int i = 0; i < Each * kWarp; ++i) {
    const int own = output + i / kWarp * kWarp;
    weights[i / kWarp][i % kWarp] =
        own < outputs ? a.matrix[(input - lane + i % kWarp) * outputs + own] : 0;
  }
  const float norm_weight = input >= a.width ? 0 : sums_squares ? 1 : a.router.norm.weight[input];
  const float* x = computed_now(a.x + input);
  float* logits = computed_now(a.logits.at(blockIdx.y, warp, output));
  const int end = computed_now(input < a.width ? a.logits.rows : 0);
  griddepcontrol_wait();

  // The next rows are on their way while these are multiplied.
  float next[kRows];
  const auto load = [&](int first) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) next[r] = first + r < end ? x[(first + r) * a.width] : 0;
  };
  load(blockIdx.z * kRows);
  if (sums_squares && blockIdx.y + blockIdx.z == 0) {
    for (int e = 0; e < kMaxExperts; e += kSplitInputs) a.routes.counts[e + threadIdx.x] = 0;
  }
#pragma unroll 1
  for (int first = blockIdx.z * kRows; first < a.logits.rows; first += gridDim.z * kRows) {
    const int rows = min(a.logits.rows - first, kRows);
#pragma unroll
    for (int r = 0; r < kRows; ++r) inputs[warp][r][lane] = next[r] * norm_weight;
    load(first + gridDim.z * kRows);
    __syncthreads();  // and the last round's sums have been read
#pragma unroll 2
    for (int r = 0; r < rows; ++r) {
      const float* row = inputs[warp][r];
      float own[Each] = {};
      if (sums_squares) {
        own[0] = warp_reduce(row[lane] * row[lane], Sum{});
      } else {
#pragma unroll
        for (int i = 0; i < Each * kWarp; ++i)
          own[i % Each] = fmaf(weights[i % Each][i / Each], row[i / Each], own[i % Each]);
      }
#pragma unroll
      for (int run = 0; run < Each; ++run) sums[run][warp][r][lane] = own[run];
    }
    __syncthreads();
#pragma unroll
    for (int run = 0; run < Each; ++run) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += sums[run][w][warp][lane];
      if (warp < rows && (run == 0 || output + run * kWarp < outputs))
        logits[first * a.logits.columns + run * kWarp] = sum;
    }
  }
}

template <int Count>
__device__ __forceinline__ int count_greater(const uint64_t* keys, uint64_t key) {
  int greater[2] = {};
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const auto two = *reinterpret_cast<const ulonglong2*>(keys + i);
    greater[0] += two.x > key, greater[1] += two.y > key;
  }
  return greater[0] + greater[1];
}

// Called by a block. Returns the router with its vectors in shared memory, after a barrier.
__device__ __forceinline__ Router with_shared_vectors(Router router, int experts) {
  __shared__ float copies[3][kMaxExperts];
  const auto share = [&](const float*& vector, float* copy) {
    if (!vector) return;
    if (threadIdx.x < experts) copy[threadIdx.x] = vector[threadIdx.x];
    vector = copy;
  };
  share(router.logit_bias, copies[0]);
  share(router.bias, copies[1]);
  share(router.expert_scales, copies[2]);
  __syncthreads();
  return router;
}

// A block takes a row, and a thread an expert. An expert's rank is the number of greater keys. It
// is counted within the warp first, and then among the finalists: the top-k of all the warps.
__global__ void __launch_bounds__(kMaxOutputs, 2) router_top_k_kernel(RouteArguments a) {
  __shared__ float router_scores[kMaxOutputs];
  __shared__ __align__(16) uint64_t keys[kMaxOutputs], finalists[kMaxOutputs];
  __shared__ int chosen[kMaxExpertsPerToken];
  griddepcontrol_launch_dependents();
  const int row = blockIdx.x, e = threadIdx.x, warp = e / kWarp;
  const int top_k = a.router.top_k, finalist_count = ceil_div(a.experts, kWarp) * top_k;
  finalists[e] = 0;
  const Router router = with_shared_vectors(a.router, a.experts);
  const float* products = computed_now(a.logits.at(0, row, 0));
  const int stride = computed_now(a.logits.rows * a.logits.columns);
  griddepcontrol_wait();

  constexpr int kInFlight = 8;  // splits
  float logit = 0, squares = 0;
#pragma unroll 1
  for (int left = a.logits.splits; left > 0; left -= kInFlight) {
    float2 parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, products += stride) {
      parts[i] = i < left ? float2{products[e], products[blockDim.x]} : float2{};
    }
#pragma unroll
    for (const float2 part : parts) logit += part.x, squares += part.y;
  }
  logit *= inverse_rms(squares, a.width, router.norm.epsilon);
  const float score = router_scores[e] =
      router.score(e < a.experts ? router.biased_logit(e, logit) : logit);

  if (router.table) {
    if (e < top_k) chosen[e] = router.table[static_cast<size_t>(a.tokens[row]) * top_k + e];
  } else {
    const uint64_t key = keys[e] = e < a.experts ? router.key(e, score) : 0;
    __syncwarp();
    const int rank_in_warp = count_greater<kWarp>(keys + warp * kWarp, key);
    if (e < a.experts && rank_in_warp < top_k) finalists[warp * top_k + rank_in_warp] = key;
    __syncthreads();
    // Two lanes share the counting for each finalist.
    const uint64_t finalist = finalists[e / 2];
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < finalist_count && warp * kWarp < 2 * finalist_count;
         first += kWarp) {
      rank += count_greater<kWarp / 2>(finalists + first + e % 2 * kWarp / 2, finalist);
    }
    rank += shuffle_xor(rank, 1);
    if (finalist != 0 && rank < top_k && e % 2 == 0) chosen[rank] = Router::expert_of(finalist);
  }
  __syncthreads();

  if (e == a.outputs - 1) {
    *a.routes.weight(Assignment::of(row, top_k)) = e == a.experts ? sigmoid_approx(logit) : 1;
  }
  if (warp > 0) return;
  const int expert = chosen[min(e, top_k - 1)];
  const Assignment assignment = Assignment::of(row, e);
  uint32_t position = 0;
  if (e < top_k && a.routes.listed) {
    a.routes.listed[row * top_k + e] = {static_cast<uint16_t>(expert),
                                        static_cast<uint16_t>(assignment.code)};
    atomicAdd(&a.routes.counts[expert], 1);
  } else if (e < top_k) {
    position = atomicAdd(&a.routes.counts[expert], 1);
  }
  const float its_score = router_scores[expert];
  const float share = router.share(its_score, warp_reduce<kMaxExpertsPerToken>(its_score, Max{}));
  const float total = warp_reduce<kMaxExpertsPerToken>(e < top_k ? share : 0, Sum{});
  if (e >= top_k) return;
  *a.routes.weight(assignment) = router.routing_weight(expert, share, total);
  if (!a.routes.listed) a.routes.assigned_to(expert)[position] = assignment.code;
}

// The grid is at most one wave, so with many rows a block uses its weights again and again.
template <int Each>
void launch_logits(Stream& stream, const RouteArguments& a) {
  dim3 grid(ceil_div(a.logits.columns - kWarp, Each * kWarp) + 1, a.logits.splits);
  const int wave = kBlocksPerSm<Each> * stream.device().multiProcessorCount / (grid.x * grid.y);
  grid.z = std::clamp(wave, 1, ceil_div(a.logits.rows, kWarps));
  stream.launch(router_logits_kernel<Each>, {grid, kSplitInputs}, a);
}

// Where each array starts in the workspace, after the counts.
struct Offsets {
  // The router may have one more output than there are experts, for the shared expert's gate.
  Offsets(const Moe& moe, int inputs, size_t rows)
      : weights(logits + sizeof(float) * splits_of(inputs) * rows *
                             (columns_of(moe.routed.count + 1) + kWarp)),
        assignments(weights + sizeof(float) * (moe.router.top_k + 1) * rows),
        // Hash routing may send a row to one expert many times.
        end(assignments + sizeof(uint16_t) * moe.routed.count * rows * moe.router.top_k) {}

  size_t listed = sizeof(uint32_t) * kMaxExperts;
  size_t logits = listed + sizeof(ListedAssignment) * kMaxListed;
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
  const bool listed = in.rows * moe.router.top_k <= std::min(kMaxListed, moe.routed.count);
  const RouteArguments arguments{
      .router = moe.router,
      .matrix = reinterpret_cast<const float*>(weight.memory.get()),
      .x = in.x,
      .tokens = in.tokens,
      .width = weight.inputs,
      .experts = moe.routed.count,
      .outputs = weight.outputs,
      .logits = {reinterpret_cast<float*>(workspace + at.logits), splits, in.rows, columns + kWarp},
      .routes = {reinterpret_cast<uint32_t*>(workspace),
                 reinterpret_cast<float*>(workspace + at.weights),
                 reinterpret_cast<uint16_t*>(workspace + at.assignments),
                 listed ? reinterpret_cast<ListedAssignment*>(workspace + at.listed) : nullptr,
                 in.rows, moe.router.top_k}};
  in.rows < kManyRows ? launch_logits<1>(stream, arguments) : launch_logits<2>(stream, arguments);
  stream.launch(router_top_k_kernel, {dim3(in.rows), columns}, arguments);
  return arguments.routes;
}

}  // namespace draftline::cuda
