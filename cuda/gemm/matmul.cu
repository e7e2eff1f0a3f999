// Chooses the tile shape, the grid, the splits and the pipeline's depth for a matmul, and launches
// it. The kernel is in matmul_kernel.cuh.
//
// A job is the output tiles of one warp, of a pair of gate and up warps, or with wgmma of a
// warpgroup.
#include <algorithm>
#include <utility>

#include "cuda/gemm/matmul.h"
#include "cuda/gemm/matmul_kernel.cuh"
#include "cuda/offload/offload.h"

namespace draftline::cuda {
namespace {

constexpr int kBytesInFlight = 40 << 10;  // a block's weights; see WeightStream
constexpr int kPipelineBytes = 48 << 10;
// A warp for each scheduler. So a small matrix leaves SMs free, on which the next matmul can start.
constexpr int kMinConsumerWarps = 4;
constexpr int kCodebookBytes = sizeof(Iq2XxsGrid<SharedCodebook::kCopies>);
constexpr int kMaxProducers = 4;        // without TMA
constexpr int kRereadBytes = 22 << 20;  // of a matrix, as much as an H100's L2 was found to keep
constexpr int64_t kMinWgmmaWork = 1 << 28;  // in multiplications

// Numbers the matrices' tiles, and sets the size of a job. Returns the jobs, and the warps of each.
template <typename Shape>
std::pair<int, int> make_jobs(MatmulArguments& a) {
  const int sides = a.gated.values ? 2 : 1;
  // A warpgroup's warps must run the same code, so gate and up of two types each get their own.
  const bool two_types = sides == 2 && a.matrices[0].weight.type != a.matrices[1].weight.type;
  const int warps = Shape::kWgmma ? kWarpgroupWarps * (two_types ? 2 : 1) : sides;
  a.job_tiles = Shape::kTiles * warps / sides;
  int tiles = 0;
  for (auto& matrix : std::span(a.matrices).first(a.matrix_count)) {
    matrix.first_tile = sides == 1 ? tiles : 0;
    tiles += matrix.weight.tile_count;
    a.tile_bytes = std::max(a.tile_bytes, matrix.weight.tile_bytes);
  }
  return {tiles / sides / a.job_tiles, warps};
}

// The bytes of a SharedCodebook, if it is needed and leaves the pipeline enough room.
int codebook_bytes(const Stream& stream, const MatmulArguments& a) {
  const auto needs = [](const auto& matrix) { return matrix.weight.type == DType::IQ2_XXS; };
  const bool has_room = stream.hopper() && stream.shared_limit() >= 4 * kCodebookBytes;
  return has_room && std::ranges::any_of(a.matrices, needs) ? kCodebookBytes : 0;
}

// Spreads the jobs evenly over a whole number of blocks per SM, then sizes the pipeline.
template <typename Shape>
void launch(Stream& stream, MatmulArguments a) {
  constexpr int kRowsBytes = Shape::kRows * kRowBytes;
  const auto [jobs, warps_per_job] = make_jobs<Shape>(a);
  const int sms = stream.device().multiProcessorCount, codebook = codebook_bytes(stream, a);
  const int limit = stream.shared_limit() - kHeaderBytes<Shape> - codebook;
  const int warp_bytes = Shape::kTiles * a.tile_bytes;
  const bool adds_splits = a.k_tiles_per_block > a.k_tiles_per_split;
  const int total_bytes =
      adds_splits ? sizeof(typename Shape::Accumulator) * kWarp : 0;  // per warp
  const int max_warps =
      std::min(kMaxConsumerWarps, (limit - Shape::kMinStages * (kRowsBytes + Shape::kAlignment)) /
                                      (Shape::kMinStages * warp_bytes + total_bytes));
  const int splits = ceil_div(a.k_tiles, a.k_tiles_per_block);
  const int row_blocks = ceil_div(a.rows, Shape::kRows);
  const int wave =
      std::clamp(sms / (splits * row_blocks), 1, ceil_div(jobs * warps_per_job, kMinConsumerWarps));
  const int blocks = std::min(jobs, round_up(ceil_div(jobs, max_warps / warps_per_job), wave));
  const int warps = ceil_div(jobs, blocks) * warps_per_job;
  a.jobs = jobs / blocks, a.larger_blocks = jobs % blocks;

  a.hopper = stream.hopper();
  // With few rows under PDL, a block fills its pipeline while the kernels before it run. It takes
  // as much shared memory as still lets two such blocks fit on an SM.
  const auto half_sm = static_cast<int>(stream.device().sharedMemPerMultiprocessor / 2 -
                                        stream.device().reservedSharedMemPerBlock);
  const int wanted_bytes =
      a.hopper && Shape::kRows <= 32 ? half_sm - kHeaderBytes<Shape> - codebook : kPipelineBytes;
  a.stage_bytes = round_up(kRowsBytes + warps * warp_bytes, Shape::kAlignment);
  const int wanted = std::max(Shape::kMinStages + 1, wanted_bytes / a.stage_bytes);
  const int fit = (limit - warps * total_bytes) / a.stage_bytes;
  a.stages = std::min({wanted, fit, a.k_tiles_per_block, kMaxStages});
  a.window = a.hopper ? window_for(kBytesInFlight, warps * warp_bytes, a.stages) : kNoWindow;
  const int64_t block_bytes = int64_t{warps} * warp_bytes * a.k_tiles;
  a.cached_blocks = row_blocks > 1 ? blocks : a.reread ? kRereadBytes / block_bytes : 0;
  const bool one_per_sm = row_blocks * blocks * splits <= sms;
  const bool lone = one_per_sm || Shape::kBlocksPerSm == 1;
  a.producers =
      a.hopper ? 2 : std::min((lone ? kMaxLoneWarps : kMaxSharingWarps) - warps, kMaxProducers);
  const int exchange_bytes = sizeof(GluExchange<Shape>) * warps / 2;
  const int end = kHeaderBytes<Shape> +
                  std::max(a.stages * a.stage_bytes + warps * total_bytes, exchange_bytes);
  a.codebook_offset = codebook > 0 ? end : 0;
  stream.launch(matmul_kernel<Shape>,
                {dim3(row_blocks, blocks, splits), (warps + a.producers) * kWarp,
                 static_cast<size_t>(end + codebook), one_per_sm},
                a);
}

// Whether wgmma can run it, and has enough work for whole warpgroups.
bool suits_wgmma(const Stream& stream, const MatmulArguments& a) {
  const int64_t work = int64_t{a.rows} * a.out.columns * a.k_tiles * kTileInputs;
  return stream.has_wgmma() && work >= kMinWgmmaWork;
}

void launch(Stream& stream, const MatmulArguments& a) {
  if (a.rows <= 8) return launch<MmaShape<1, 1>>(stream, a);
  if (a.rows <= 16) return launch<MmaShape<1, 2>>(stream, a);
  if (suits_wgmma(stream, a)) {
    if (a.rows <= 32) return launch<WgmmaShape<4>>(stream, a);
    return a.rows <= 64 ? launch<WgmmaShape<8>>(stream, a) : launch<WgmmaShape<16>>(stream, a);
  }
  // The larger tile reads less shared memory, but the smaller gives a small matrix more warps.
  const int small_tiles = ceil_div(a.out.columns, kTileOutputs) * ceil_div(a.rows, 32) *
                          ceil_div(a.k_tiles, a.k_tiles_per_block);
  if (a.rows <= 32 || small_tiles <= kMaxConsumerWarps * stream.device().multiProcessorCount)
    return launch<MmaShape<1, 4>>(stream, a);
  launch<MmaShape<2, 8>>(stream, a);
}

// The arguments for a single split, without an output. Offloaded weights are sent on their way.
MatmulArguments arguments_for(Stream& stream, const Activations& in, int rows,
                              std::initializer_list<Linear> linears) {
  MatmulArguments a{};
  a.in = view_of(in);
  a.rows = rows;
  a.k_tiles = a.k_tiles_per_split = a.k_tiles_per_block = ceil_div(in.width, kTileInputs);
  a.out = {nullptr, 1, rows, 0};
  MatmulOperand operands[kMaxMatrices];
  for (const Linear& linear : linears) {
    if (!linear.weight) continue;
    operands[a.matrix_count] = {linear.weight, &a.matrices[a.matrix_count].weight};
    a.matrices[a.matrix_count++] = {view_of(*linear.weight), linear.bias, a.out.columns};
    a.reread = linear.weight->reread;
    a.out.columns += linear.weight->outputs;
  }
  stream_weights(stream, std::span(operands).first(a.matrix_count));
  return a;
}

struct SoftcapArguments {
  float* logits;
  size_t count;
  float scale;
  float softcap;
};

__global__ void softcap_kernel(SoftcapArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= a.count) return;
  const float logit = a.logits[i] * a.scale;
  a.logits[i] = a.softcap > 0 && isfinite(logit) ? a.softcap * tanhf(logit / a.softcap) : logit;
}

SplitKSums launch_into_workspace(Stream& stream, MatmulArguments a) {
  a.out.splits = ceil_div(a.k_tiles, a.k_tiles_per_block);
  a.out.values = reinterpret_cast<float*>(
      stream.workspace(sizeof(float) * a.out.splits * a.rows * a.out.columns));
  launch(stream, a);
  return a.out;
}

}  // namespace

SplitKSums matmul_split_k(Stream& stream, const Activations& in, int rows,
                          std::initializer_list<Linear> linears, int k_tiles_per_split) {
  MatmulArguments a = arguments_for(stream, in, rows, linears);
  a.k_tiles_per_split = a.k_tiles_per_block = k_tiles_per_split;
  return launch_into_workspace(stream, a);
}

SplitKSums matmul_split_k(Stream& stream, const Activations& in, int rows,
                          std::initializer_list<Linear> linears) {
  // A matrix with few outputs has too few tiles to give every SM this many warps.
  constexpr int kWarpsPerSm = 6;
  MatmulArguments a = arguments_for(stream, in, rows, linears);
  const int sms = stream.device().multiProcessorCount;
  const int tiles = ceil_div(a.out.columns, kTileOutputs);
  int splits = 1;
  while (splits < SplitKSums::kMaxSplits && tiles * splits < kWarpsPerSm * sms) {
    splits *= 2;
  }
  a.k_tiles_per_split = std::max(2, ceil_div(a.k_tiles, splits));
  // Many rows fill the GPU by themselves. A block then takes all the splits and adds them up, which
  // saves writing each one's sums to memory and reading them back.
  const bool fills_gpu =
      tiles * ceil_div(rows, WgmmaShape<16>::kRows) >= kWarpgroupWarps * (sms * 7 / 8);
  const bool adds_splits = rows > WgmmaShape<8>::kRows && suits_wgmma(stream, a) && fills_gpu;
  a.k_tiles_per_block = adds_splits ? a.k_tiles : a.k_tiles_per_split;
  return launch_into_workspace(stream, a);
}

void matmul_gated(Stream& stream, const Activations& in, int rows, const Linear& gate,
                  const Linear& up, const GluActivation& activation, Activations& out) {
  MatmulArguments a = arguments_for(stream, in, rows, {gate, up});
  a.gated = view_of(out);
  a.glu = {activation, max_row_norm(*gate.weight, 0, out.width),
           max_row_norm(*up.weight, 0, out.width), gate.bias || up.bias};
  launch(stream, a);
}

void matmul_logits(Stream& stream, const Activations& in, int rows, const Weight& head, float scale,
                   float softcap, float* logits) {
  MatmulArguments a = arguments_for(stream, in, rows, {Linear{&head}});
  a.out.values = logits;
  launch(stream, a);
  if (scale == 1 && softcap <= 0) return;
  constexpr size_t kThreads = 256;
  const size_t count = static_cast<size_t>(rows) * head.outputs;
  stream.launch(softcap_kernel, {dim3(ceil_div(count, kThreads)), kThreads},
                {logits, count, scale, softcap});
}

}  // namespace draftline::cuda
