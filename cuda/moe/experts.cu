// A MoE layer in five launches: the router's matmul and its top-k (routing.cu), gate and up, down
// (experts_kernel.cuh), and the sum over each row's experts.
#include <algorithm>

#include "cuda/common/split_k.cuh"
#include "cuda/moe/experts.h"
#include "cuda/moe/experts_kernel.cuh"
#include "cuda/norm/norm.h"
#include "cuda/offload/expert_cache.h"

namespace draftline::cuda {
namespace {

constexpr int kLonePipelineBytes = 144 << 10;  // for a block that has an SM to itself
constexpr int kBytesInFlight = 48 << 10;       // a block's weights; see WeightStream
constexpr int kMinStages = 3;
// Gate and up have few tasks and long ones, which smaller parts spread more evenly over the blocks.
constexpr int kMaxGatedConsumers = 8;
// Groups have 8 rows while the average expert has at most this many, and then 16 up to this many.
constexpr int kMeanRowsFor8 = 1, kMeanRowsFor16 = 6;

Glu glu_of(const Experts& experts) {
  const auto largest_norm = [&](const ExpertMatrix& matrix) {
    float norm = 0;
    for (int expert = 0; expert < experts.count; ++expert) {
      norm =
          std::max(norm, max_row_norm(*matrix.weight, matrix.first_output(expert), experts.width));
    }
    return norm;
  };
  return {experts.gating, largest_norm(experts.gate), largest_norm(experts.up),
          experts.gate.bias || experts.up.bias};
}

// `outputs` is of one expert, in each of the matrices.
ExpertSet set_of(const Experts& experts, const Glu& glu, int outputs,
                 std::initializer_list<ExpertMatrix> matrices) {
  ExpertSet set{.glu = glu};
  if (experts.count == 0) return set;
  const auto* cache = static_cast<const SlotCache*>(experts.cache);
  if (cache) set.slots = cache->slots_of(experts);
  StackedMatrix* next = set.matrices;
  for (const ExpertMatrix& matrix : matrices) {
    *next++ = {cache ? cache->view(experts, matrix) : view_of(*matrix.weight), matrix.bias,
               matrix.first / kTileOutputs, matrix.stride / kTileOutputs};
    set.inputs = matrix.weight->inputs;
  }
  set.jobs = outputs / kTileOutputs;
  return set;
}

// Divides each expert's jobs into parts, then sizes the grid and the pipeline.
template <typename Shape>
void launch(Stream& stream, ExpertsArguments a, int experts) {
  const int assignments = a.routes.rows * a.routes.top_k;
  const int most_groups[2] = {
      ceil_div(a.routes.rows, Shape::kRows),
      (assignments + std::min(assignments, experts) * (Shape::kRows - 1)) / Shape::kRows};
  const bool gated = a.gated.first.values;
  const int warps_per_job = gated ? 2 : 1, exchange_bytes = gated ? sizeof(GluExchange<Shape>) : 0;
  constexpr int kRowsBytes = Shape::kRows * kRowBytes;
  const auto job_bytes = [](const ExpertSet& set) {
    return Shape::kTiles * (set.matrices[0].weight.tile_bytes + set.matrices[1].weight.tile_bytes);
  };
  const int reserved = static_cast<int>(stream.device().reservedSharedMemPerBlock);
  int room = stream.shared_limit() / Shape::kBlocksPerSm - reserved - kExpertHeaderBytes;

  for (ExpertSet& set : a.sets) set.jobs /= Shape::kTiles;
  const auto divide = [&](int max_jobs) {
    int tasks = 0;
    for (int i = 0; i < 2; ++i) {
      ExpertSet& set = a.sets[i];
      if (set.jobs == 0) continue;
      const int fit = (room - max_jobs * exchange_bytes - kMinStages * kRowsBytes) /
                      (kMinStages * job_bytes(set));
      set.parts = ceil_div(set.jobs, std::clamp(fit, 1, max_jobs));
      tasks += most_groups[i] * set.parts;
    }
    return tasks;
  };
  // With few experts in use, smaller parts draw on more SMs.
  const int sms = stream.device().multiProcessorCount;
  int max_jobs = (gated ? kMaxGatedConsumers : kMaxExpertConsumers) / warps_per_job;
  while (max_jobs > 1 && divide(max_jobs - 1) <= sms) --max_jobs;
  const int tasks = divide(max_jobs);
  const int blocks = std::min(tasks, Shape::kBlocksPerSm * sms);
  if (tasks <= sms) room = std::min(kLonePipelineBytes, stream.shared_limit() - kExpertHeaderBytes);

  int jobs = 0, weight_bytes = 0, k_tiles = 0;  // the most that a task has
  for (const ExpertSet& set : a.sets) {
    if (set.jobs == 0) continue;
    jobs = std::max(jobs, ceil_div(set.jobs, set.parts));
    weight_bytes = std::max(weight_bytes, ceil_div(set.jobs, set.parts) * job_bytes(set));
    k_tiles = std::max(k_tiles, ceil_div(set.inputs, kTileInputs));
  }
  a.shared_tasks = most_groups[0] * a.sets[0].parts;
  a.hopper = stream.hopper();
  a.consumers = jobs * warps_per_job;
  a.stage_bytes = kRowsBytes + weight_bytes;
  a.stages = std::min({(room - jobs * exchange_bytes) / a.stage_bytes,
                       ceil_div(tasks, blocks) * k_tiles, kMaxStages});
  a.window = a.hopper ? window_for(kBytesInFlight, weight_bytes, a.stages) : kNoWindow;
  const int copiers = a.hopper ? 1 : 2;
  const int warps = a.consumers + 2 + copiers;  // with the scheduler and the gatherer
  const size_t bytes = kExpertHeaderBytes + a.stages * a.stage_bytes + jobs * exchange_bytes;
  // A down launch starts while the gated one runs. Left to themselves, its blocks would crowd onto
  // the few SMs which that leaves free.
  const int limit = tasks > sms ? 0 : gated ? 1 : 2;
  stream.launch(experts_kernel<Shape>, {dim3(blocks), warps * kWarp, bytes, limit}, a);
}

void launch(Stream& stream, const ExpertsArguments& a, int experts) {
  const auto suits = [&, rows = a.routes.rows](int group_rows, int mean_rows) {
    return rows <= group_rows || rows * a.routes.top_k <= mean_rows * experts;
  };
  if (suits(8, kMeanRowsFor8)) return launch<MmaShape<1, 1>>(stream, a, experts);
  if (suits(16, kMeanRowsFor16)) return launch<MmaShape<1, 2>>(stream, a, experts);
  launch<MmaShape<2, 4>>(stream, a, experts);
}

struct SumArguments {
  SplitKSums results;
  float* out;
};

constexpr int kSumThreads = 256;

__global__ void __launch_bounds__(kSumThreads) sum_experts_kernel(SumArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int row = blockIdx.y, column = blockIdx.x * kSumThreads + threadIdx.x;
  if (column >= a.results.columns) return;
  a.out[static_cast<size_t>(row) * a.results.columns + column] =
      sum_splits<kMaxExpertsPerToken + 1>(a.results, row, column);
}

// The workspace holds each slot's hidden activations, then each slot's result, then the routes.
struct MoeWorkspace {
  MoeWorkspace(const Moe& moe, int hidden_size, int rows)
      : max_rows(round_up(rows, kMaxRows)),
        slot_values(values_of(moe.routed)),
        results(sizeof(half) * (moe.router.top_k * slot_values + values_of(moe.shared))),
        routes(results +
               sizeof(float) * (moe.router.top_k + moe.shared.count) * rows * hidden_size),
        end(routes + routing_bytes(moe, hidden_size, rows)) {}

  size_t values_of(const Experts& experts) const {
    return static_cast<size_t>(max_rows) * round_up(experts.width, kTileInputs);
  }

  int max_rows;
  size_t slot_values;
  size_t results, routes, end;  // offsets in bytes
};

class CudaMoeOps final : public MoeOps {
 public:
  explicit CudaMoeOps(Stream& stream) : stream_(stream) {}

  std::unique_ptr<Weight> load_router(std::span<const float> matrix, int inputs) override {
    return cuda::load_router(stream_, matrix, inputs);
  }

  void forward(const Moe& moe, const MoeInput& in, float* out) override {
    const SplitKSums results = run(moe, in);
    stream_.launch(sum_experts_kernel,
                   {dim3(ceil_div(results.columns, kSumThreads), in.rows), kSumThreads},
                   {results, out});
  }

  void forward_residual(const Moe& moe, const MoeInput& in, float* x, const RmsNorm& norm,
                        Activations& out) override {
    add_rms_norm(stream_, run(moe, in), true, x, norm, out);
  }

 private:
  // Returns the experts' weighted results, with a split for each slot.
  SplitKSums run(const Moe& moe, const MoeInput& in) {
    const auto& [router, routed, shared] = moe;
    const int width = in.normed.width;
    const MoeWorkspace at(moe, width, in.rows);
    std::byte* workspace = stream_.workspace(at.end);
    const SlotActivations hidden{{reinterpret_cast<uint16_t*>(workspace), nullptr, at.max_rows},
                                 static_cast<uint32_t>(at.slot_values)};
    const SplitKSums results{reinterpret_cast<float*>(workspace + at.results),
                             router.top_k + shared.count, in.rows, width};
    auto* cache = static_cast<SlotCache*>(routed.cache);
    const bool prefetched = cache && cache->prefetch(routed, in.rows * router.top_k);
    const Routes routes = route(stream_, moe, in, workspace + at.routes);
    if (cache && !prefetched) cache->fetch(routed, routes.counts);

    const Glu shared_glu = glu_of(shared), routed_glu = glu_of(routed);
    const ActivationsView& input = view_of(in.normed);
    launch(stream_,
           {.sets = {set_of(shared, shared_glu, shared.width, {shared.gate, shared.up}),
                     set_of(routed, routed_glu, routed.width, {routed.gate, routed.up})},
            .routes = routes,
            .input_bounds = input.bounds,
            .in = {input, 0},
            .gated = hidden},
           routed.count);
    launch(stream_,
           {.sets = {set_of(shared, shared_glu, width, {shared.down}),
                     set_of(routed, routed_glu, width, {routed.down})},
            .routes = routes,
            .input_bounds = input.bounds,
            .in = hidden,
            .out = results},
           routed.count);
    return results;
  }

  Stream& stream_;
};

}  // namespace

size_t moe_workspace_bytes(const Moe& moe, int hidden_size, int rows) {
  return MoeWorkspace(moe, hidden_size, rows).end;
}

std::unique_ptr<MoeOps> make_moe_ops(Stream& stream) {
  return std::make_unique<CudaMoeOps>(stream);
}

}  // namespace draftline::cuda
