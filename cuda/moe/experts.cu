// A mixture of experts in five launches: the router's product, the choice (both in routing.cu),
// gate and up, down, and the sum.
//
// An expert's rows are cut into groups, as many as a warp holds sums for, and a block multiplies
// one group by some of that expert's tiles. The grid allows for the most groups that the rows could
// make; a block finds its own from the experts' counts, or leaves. Blocks are small, so that while
// one starts or ends, its neighbours on the multiprocessor keep the memory busy. The shared
// expert's blocks are the first of the same grid.
//
// An output is one unsplit chain of tensor-core steps, the same in whichever group and place its
// row lands.
#include <algorithm>

#include "cuda/common/pipeline.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/gemm/mma_tile.cuh"
#include "cuda/moe/experts.h"
#include "cuda/moe/routing.h"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

// The warps of a block that multiply (one more feeds them), and the blocks of a multiprocessor.
template <typename Shape>
constexpr int kMaxWarps = Shape::kTiles == 1 ? 8 : 6;
template <typename Shape>
constexpr int kResidentBlocks = Shape::kTiles == 1 ? 4 : 2;
constexpr int kLoneRingBytes = 144 << 10;  // for a block that has a multiprocessor to itself
// Groups have 8 rows while the average expert has at most this many, and then 16 up to this many.
constexpr int kMeanRowsFor8 = 1, kMeanRowsFor16 = 6;

constexpr int kHeaderBytes = kRingHeaderBytes + 128;  // the barriers, then the block's Group

// A matrix for each expert, in tiles.
struct Part {
  MatrixView matrix;
  int first;
  int stride;
};

// The routed experts or the shared one, in one of the two products.
struct Bank {
  Part parts[2];  // gate and up, or down and an empty one
  GluActivation gating;
  int inputs;
  int jobs;    // of a group: one per warp, or if gated, per pair of warps
  int blocks;  // that share those
  int stages;
  int stage_bytes;  // a stage is the group's rows, then the block's tiles of each part
};

// Rows of halves for each of a row's choices.
struct Planes {
  RowsView first;
  uint32_t stride;  // in halves; 0 if the choices have the same rows
};

struct Product {
  Bank banks[2];  // shared, routed
  int shared_blocks;
  Routes routes;
  Planes in;
  Planes gated;  // if set, it gets gating(part 0, part 1)
  Partials out;  // otherwise this gets part 0 times the choice's weight, with a split per choice
  bool hopper;
};

struct Group {
  int expert;
  int first;  // among the expert's visits
  int total;  // of those; 0 if there is no such group
};

// Called by one warp. Groups are numbered through the experts in order, so that an expert's groups
// run at the same time, and all but one find its weights in L2.
template <typename Shape>
__device__ __forceinline__ void find_group(const Routes& routes, int index, Group& group) {
  constexpr int kEach = kMaxExperts / kWarp;
  const int lane = threadIdx.x;
  unsigned counts[kEach];
#pragma unroll
  for (int i = 0; i < kEach; i += 4) {
    const uint4 four = __ldcg(reinterpret_cast<const uint4*>(routes.counts + kEach * lane + i));
    counts[i] = four.x, counts[i + 1] = four.y, counts[i + 2] = four.z, counts[i + 3] = four.w;
  }
  const auto groups_of = [&](int i) -> int { return ceil_div<unsigned>(counts[i], Shape::kRows); };
  int own = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) own += groups_of(i);
  int end = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }

  if (lane == kWarp - 1 && index >= end) group = {};
  index -= end - own;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (index >= 0 && index < groups_of(i)) {
      group = {kEach * lane + i, index * Shape::kRows, static_cast<int>(counts[i])};
    }
    index -= groups_of(i);
  }
}

// What a block multiplies.
struct Work {
  Group group;
  int rows;
  Visit visit;     // lane i has the group's ith
  int first_tile;  // within the expert
  int tiles;       // of each part
  int slices;

  __device__ __forceinline__ Visit visit_at(int i) const {
    return {__shfl_sync(kAllLanes, visit.code, i)};
  }
  __device__ __forceinline__ int first_tile_of(const Part& part) const {
    return part.first + group.expert * part.stride + first_tile;
  }
};

template <typename Shape>
__device__ __forceinline__ void feed(const Product& p, const Bank& bank, const Work& work,
                                     const Ring& ring) {
  // Lanes 0 and 1 have a part each.
  const auto bytes_of = [&](int i) { return work.tiles * bank.parts[i].matrix.tile_bytes; };
  const int lane = threadIdx.x % kWarp, which = lane % 2;
  const Part& part = bank.parts[which];
  Flow flow{part.matrix.tile(0, work.first_tile_of(part)),
            static_cast<uint32_t>(part.matrix.offset(1, 0)),
            kHeaderBytes + Shape::kRows * kRowBytes + which * bytes_of(0),
            lane < 2 ? bytes_of(which) : 0, work.group.total <= Shape::kRows};
  const int bytes = bytes_of(0) + bytes_of(1);
  const auto request_weights = [&](int stage) {
    ring.expect(stage, bytes);
    ring.copy(stage, bank.stage_bytes, flow, true);
  };
  const int early = p.hopper ? bank.stages : 0;
#pragma unroll 1
  for (int slice = 0; slice < early; ++slice) request_weights(slice);

  // Half a warp copies a row, in runs of 8 halves. Odd rows keep their runs in another order (see
  // RowsView), and a row may be odd at one end of the copy and even at the other.
  const int run = threadIdx.x % 16, odd = threadIdx.x % kWarp / 16;
  uint32_t sources[Shape::kRows / 2];
#pragma unroll
  for (int i = 0; i < Shape::kRows / 2; ++i) {
    const Visit visit = work.visit_at(2 * i + odd);
    sources[i] = visit.choice() * p.in.stride + visit.row() * kTileInputs +
                 8 * (run ^ (visit.row() % 2 * 4));
  }
  const int place = kHeaderBytes + odd * kRowBytes + 16 * (run ^ (odd * 4));
  await_previous();

  Cursor at;
#pragma unroll 1
  for (int slice = 0; slice < work.slices; ++slice, at.advance(bank.stages)) {
    if (slice >= bank.stages) ring.await_free(at);
    if (slice >= early) request_weights(at.stage);
    const uint16_t* rows = p.in.first.slice(slice, 0);
    const bool real = slice * kTileInputs + run % 4 * kGroup < bank.inputs;
#pragma unroll
    for (int i = 0; i < Shape::kRows / 2; ++i) {
      if (2 * i + odd < work.rows) {
        ring.gather(place + at.stage * bank.stage_bytes + 2 * i * kRowBytes, rows + sources[i],
                    real);
      }
    }
    ring.publish(at.stage, true);
  }
}

template <typename Shape>
__global__ void __launch_bounds__((kMaxWarps<Shape> + 1) * kWarp, kResidentBlocks<Shape>)
    experts_kernel(const __grid_constant__ Product p) {
  extern __shared__ __align__(128) std::byte shared[];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool gated = p.gated.first.halves, routed = blockIdx.x >= p.shared_blocks;
  // Gate and up hold the next launch back until the routes are known. So down may read them, and
  // fill its ring with weights, before it waits.
  if (gated && routed) await_previous();
  release_next();

  const Bank& bank = p.banks[routed];
  const int block = blockIdx.x - (routed ? p.shared_blocks : 0);
  const int first_job = bank.jobs * (block % bank.blocks) / bank.blocks;
  const int jobs = bank.jobs * (block % bank.blocks + 1) / bank.blocks - first_job;
  const int warps = gated ? 2 * jobs : jobs;
  Group& found = *reinterpret_cast<Group*>(shared + kRingHeaderBytes);
  if (routed && warp == 0) find_group<Shape>(p.routes, block / bank.blocks, found);
  const Ring ring(shared, p.hopper);
  ring.open(bank.stages, warps, true);

  const Group group = routed ? found : Group{0, block / bank.blocks * Shape::kRows, p.routes.rows};
  if (group.total == 0 || warp > warps) return;
  Work work{group,
            min(group.total - group.first, Shape::kRows),
            {},
            first_job * Shape::kTiles,
            jobs * Shape::kTiles,
            ceil_div(bank.inputs, kTileInputs)};
  if (lane < work.rows) {
    work.visit = routed ? Visit{__ldcg(p.routes.visits_to(group.expert) + group.first + lane)}
                        : Visit::of(group.first + lane, p.routes.top_k);
  }
  if (warp == warps) return feed<Shape>(p, bank, work, ring);

  const int which = warp >= jobs, job = warp - which * jobs;
  const Part& part = bank.parts[which];
  const int offset = Shape::kRows * kRowBytes +
                     which * work.tiles * bank.parts[0].matrix.tile_bytes +
                     job * Shape::kTiles * part.matrix.tile_bytes;
  const int own_output = job * Shape::kTiles * kTileOutputs + lane / 4;

  // Read now, to be off the critical path at the end.
  float scales[2 * Shape::kTiles];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    scales[i] = part.matrix.scales[work.first_tile_of(part) * kTileOutputs + own_output + 8 * i];
  }
  const float weight = gated ? 0 : __ldcg(p.routes.weight(work.visit));
  await_previous();

  typename Shape::Sums sums = {};
  with_format(part.matrix.type, [&](auto tag) {
    Cursor at;
#pragma unroll 1
    for (int slice = 0; slice < work.slices; ++slice, at.advance(bank.stages)) {
      const std::byte* stage = ring.data(kHeaderBytes + at.stage * bank.stage_bytes);
      ring.await_full(at);
      multiply_slice<Shape, typename decltype(tag)::type>(stage, stage + offset, sums);
      if (slice + bank.stages < work.slices) ring.release(at.stage);
    }
  });
  const auto result = [&](int i, int j) { return sum_at<Shape>(sums, i, j) * scales[i]; };

  auto& ups = reinterpret_cast<Crossing<Shape>*>(shared + kHeaderBytes)[job];
  if (gated) {
    cross_over<Shape>(warps, which == 1, ups, result);
    if (which == 1) return;
  }
#pragma unroll
  for (int j = 0; j < 2 * Shape::kOctets; ++j) {
    const int place = j / 2 * 8 + lane % 4 * 2 + j % 2;
    const Visit visit = work.visit_at(place);
    const float its_weight = __shfl_sync(kAllLanes, weight, place);
#pragma unroll
    for (int i = 0; i < 2 * Shape::kTiles; ++i) {
      const int output = work.first_tile * kTileOutputs + own_output + 8 * i;
      if (place >= work.rows) continue;
      if (gated) {
        p.gated.first.at(visit.row(), output)[visit.choice() * p.gated.stride] =
            saturated_pair(apply(bank.gating, result(i, j), ups[i][j][lane]), 0);
      } else {
        *p.out.at(visit.choice(), visit.row(), output) = result(i, j) * its_weight;
      }
    }
  }
}

// `outputs` is of one expert, in each of the stacks.
Bank bank_of(const Experts& experts, int outputs, std::initializer_list<ExpertMatrix> stacks) {
  Bank bank{.gating = experts.gating};
  if (experts.count == 0) return bank;
  Part* part = bank.parts;
  for (const ExpertMatrix& stack : stacks) {
    *part++ = {view_of(*stack.weight), stack.first / kTileOutputs, stack.stride / kTileOutputs};
    bank.inputs = stack.weight->inputs;
  }
  bank.jobs = outputs / kTileOutputs;
  return bank;
}

// Shares each group's jobs between blocks, then sizes the rings.
template <typename Shape>
void launch(Stream& stream, Product p, int experts) {
  const Routes& routes = p.routes;
  const int visits = routes.rows * routes.top_k;
  const int groups[2] = {ceil_div(routes.rows, Shape::kRows),
                         (visits + std::min(visits, experts) * (Shape::kRows - 1)) / Shape::kRows};
  const bool gated = p.gated.first.halves;
  const int warps_per_job = gated ? 2 : 1;
  constexpr int kRowsBytes = Shape::kRows * kRowBytes;
  const auto job_bytes = [](const Bank& bank) {
    return Shape::kTiles * (bank.parts[0].matrix.tile_bytes + bank.parts[1].matrix.tile_bytes);
  };
  const int reserved = static_cast<int>(stream.device().reservedSharedMemPerBlock);
  int room = stream.shared_limit() / kResidentBlocks<Shape> - reserved - kHeaderBytes;

  for (Bank& bank : p.banks) bank.jobs /= Shape::kTiles;
  const auto divide = [&](int most_jobs) {
    int blocks = 0;
    for (int i = 0; i < 2; ++i) {
      Bank& bank = p.banks[i];
      if (bank.jobs == 0) continue;
      const int fit = (room / 2 - kRowsBytes) / job_bytes(bank);
      bank.blocks = ceil_div(bank.jobs, std::clamp(fit, 1, most_jobs));
      blocks += groups[i] * bank.blocks;
    }
    return blocks;
  };
  // With few experts in use, smaller blocks with deeper rings draw on more multiprocessors.
  const int processors = stream.device().multiProcessorCount;
  int most_jobs = kMaxWarps<Shape> / warps_per_job;
  while (most_jobs > 1 && divide(most_jobs - 1) <= processors) --most_jobs;
  const int blocks = divide(most_jobs);
  const bool lone = blocks <= processors;
  if (lone) room = std::min(kLoneRingBytes, stream.shared_limit() - kHeaderBytes);

  int warps = 0;
  size_t bytes = 0;
  for (Bank& bank : p.banks) {
    if (bank.jobs == 0) continue;
    const int jobs = ceil_div(bank.jobs, bank.blocks);
    bank.stage_bytes = kRowsBytes + jobs * job_bytes(bank);
    bank.stages = std::min(std::clamp(room / bank.stage_bytes, 2, kMaxStages),
                           ceil_div(bank.inputs, kTileInputs));
    warps = std::max(warps, jobs * warps_per_job);
    bytes = std::max({bytes, static_cast<size_t>(bank.stages) * bank.stage_bytes,
                      gated ? jobs * sizeof(Crossing<Shape>) : 0});
  }
  p.shared_blocks = groups[0] * p.banks[0].blocks;
  p.hopper = stream.hopper();
  stream.launch(experts_kernel<Shape>,
                {dim3(blocks), (warps + 1) * kWarp, kHeaderBytes + bytes, lone && gated}, p);
}

void launch(Stream& stream, const Product& p, int experts) {
  const auto suits = [&, rows = p.routes.rows](int group_rows, int mean_rows) {
    return rows <= group_rows || rows * p.routes.top_k <= mean_rows * experts;
  };
  if (suits(8, kMeanRowsFor8)) return launch<WarpShape<1, 1>>(stream, p, experts);
  if (suits(16, kMeanRowsFor16)) return launch<WarpShape<1, 2>>(stream, p, experts);
  launch<WarpShape<2, 4>>(stream, p, experts);
}

struct SumArguments {
  Partials addends;
  float* out;
};

constexpr int kSumThreads = 256;

__global__ void __launch_bounds__(kSumThreads) sum_kernel(SumArguments a) {
  release_next();
  await_previous();
  const int row = blockIdx.y, column = blockIdx.x * kSumThreads + threadIdx.x;
  if (column >= a.addends.columns) return;
  a.out[static_cast<size_t>(row) * a.addends.columns + column] =
      total<kMaxExpertsPerToken + 1>(a.addends, row, column);
}

class CudaMoeOps final : public MoeOps {
 public:
  explicit CudaMoeOps(Stream& stream) : stream_(stream) {}

  std::unique_ptr<Weight> load_router(std::span<const float> matrix, int inputs) override {
    return cuda::load_router(stream_, matrix, inputs);
  }

  void forward(const Moe& moe, const MoeInput& in, float* out) override {
    const Partials results = run(moe, in);
    stream_.launch(sum_kernel, {dim3(ceil_div(results.columns, kSumThreads), in.rows), kSumThreads},
                   {results, out});
  }

  void forward_residual(const Moe& moe, const MoeInput& in, float* x, const RmsNorm& norm,
                        Activations& out) override {
    add_rms_norm(stream_, run(moe, in), true, x, norm, out);
  }

 private:
  // The weighted results, in the stream's scratch.
  Partials run(const Moe& moe, const MoeInput& in) {
    const auto& [router, routed, shared] = moe;
    const int width = in.normed.width;
    const auto halves_of = [](const Experts& experts) {
      return size_t{kMaxRows} * round_up(experts.width, kTileInputs);
    };
    Partials results{nullptr, router.top_k + shared.count, in.rows, width};
    const size_t result_bytes = sizeof(float) * results.splits * in.rows * width;
    const size_t hidden_bytes =
        sizeof(half) * (router.top_k * halves_of(routed) + halves_of(shared));
    std::byte* space = stream_.scratch(hidden_bytes + result_bytes + routing_bytes(moe, in.rows));
    const Planes hidden{{reinterpret_cast<uint16_t*>(space)},
                        static_cast<uint32_t>(halves_of(routed))};
    results.values = reinterpret_cast<float*>(space + hidden_bytes);

    const Routes routes = route(stream_, moe, in, space + hidden_bytes + result_bytes);
    const auto gate_and_up = [](const Experts& e) { return bank_of(e, e.width, {e.gate, e.up}); };
    const auto down = [&](const Experts& e) { return bank_of(e, width, {e.down}); };
    launch(stream_,
           {.banks = {gate_and_up(shared), gate_and_up(routed)},
            .routes = routes,
            .in = {view_of(in.normed), 0},
            .gated = hidden},
           routed.count);
    launch(stream_,
           {.banks = {down(shared), down(routed)}, .routes = routes, .in = hidden, .out = results},
           routed.count);
    return results;
  }

  Stream& stream_;
};

}  // namespace

std::unique_ptr<MoeOps> make_moe_ops(Stream& stream) {
  return std::make_unique<CudaMoeOps>(stream);
}

}  // namespace draftline::cuda
