// The matrix product, for every tensor type and row count.
//
// Weights are the 16-wide operand of the tensor cores and rows the 8-wide one, so one row and
// eight cost the same. A warp owns one or two tiles of outputs and walks along the inputs, a slice
// at a time; the warps of a block share that slice of the rows. Both arrive through a ring of
// stages in shared memory, whose weights are requested before the previous kernel has ended.
//
// An output is one chain of tensor-core steps in input order, cut into splits at places that only
// the matrix's shape decides. Everything chosen by row count (tiles per warp, warps, blocks,
// stages, warpgroups) moves whole chains between warps, and so changes no bit.
#include <algorithm>

#include "cuda/common/pipeline.cuh"
#include "cuda/gemm/wgmma_tile.cuh"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kMaxParts = 4;
constexpr int kMaxWarps = 12;  // that multiply; one more feeds them
// A deeper ring is slower, and so is filling it all at once: its first requests hold up the small
// kernel that it is waiting for.
constexpr int kRingBytes = 48 << 10;
constexpr int kPacedBytesPerClock = 32, kLeastPacedBytes = 8 << 10;
constexpr int kRereadBytes = 22 << 20;  // of a matrix, as much as an H100's L2 was found to keep
constexpr int64_t kLeastGroupWork = 1 << 29;  // in multiplications

struct Part {
  MatrixView matrix;
  const float* bias;
  int first_column;  // in the output
};

// A launch multiplies up to four matrices, of any types, by the same rows.
struct Product {
  RowsView in;
  int rows;
  int slices;
  int slices_per_split;

  Partials out;
  RowsView gated;  // if set, it gets gating(part 0, part 1) instead
  GluActivation gating;

  int jobs;       // a block gets whole ones
  int job_tiles;  // if gated, of each part
  int stages;
  int stage_bytes;  // a stage is the block's rows, then its tiles of each part
  bool hopper;
  bool reread;
  int cached_blocks;  // whose weights are to stay in L2
  int pace;           // in clocks, between the stages that are requested early

  // Last, and read only as far as they are used: a block's start waits for each line that it reads.
  int part_count;
  Part parts[kMaxParts];
};

// A block's tiles of one part. They are adjacent, in global memory and in a stage.
struct Share {
  int first_tile;
  int tiles;
  int offset;  // in a stage
  int bytes;
};

template <typename Shape>
__device__ __forceinline__ void find_shares(const Product& p, Share (&shares)[kMaxParts]) {
  int begin = p.jobs * blockIdx.y / gridDim.y * p.job_tiles;
  int end = p.jobs * (blockIdx.y + 1) / gridDim.y * p.job_tiles;
  int offset = Shape::kRows * kRowBytes;
#pragma unroll
  for (int i = 0; i < kMaxParts; ++i) {
    if (i == p.part_count) break;
    const MatrixView& matrix = p.parts[i].matrix;
    const int first = min(max(begin, 0), matrix.tile_count);
    const int tiles = min(max(end, 0), matrix.tile_count) - first;
    shares[i] = {first, tiles, offset, tiles * matrix.tile_bytes};
    offset += shares[i].bytes;
    if (!p.gated.halves) begin -= matrix.tile_count, end -= matrix.tile_count;
  }
}

template <typename Shape>
__device__ __forceinline__ void feed(const Product& p, const Share (&shares)[kMaxParts],
                                     const Ring& ring, int slices) {
  // A lane for each part, and one for the rows. A slice of 4-bit weights allows only a few
  // hundred clocks, so the loops do nothing but copy.
  const int lane = threadIdx.x % kWarp;
  const int first_slice = blockIdx.z * p.slices_per_split, first_row = blockIdx.x * Shape::kRows;
  const bool has_rows = lane == kMaxParts;
  const int rows = round_up(min(p.rows - first_row, Shape::kRows), Shape::kGrouped ? 8 : 1);
  Flow flow{reinterpret_cast<const std::byte*>(p.in.slice(first_slice, first_row)),
            kMaxRows * kRowBytes, kRingHeaderBytes, has_rows ? rows * kRowBytes : 0, false};
#pragma unroll
  for (int i = 0; i < kMaxParts; ++i) {
    if (i == p.part_count) break;
    const MatrixView& matrix = p.parts[i].matrix;
    if (lane != i) continue;
    flow = {matrix.tile(first_slice, shares[i].first_tile),
            static_cast<uint32_t>(matrix.offset(1, 0)), kRingHeaderBytes + shares[i].offset,
            shares[i].bytes, blockIdx.y >= p.cached_blocks};
  }
  const int bytes = __reduce_add_sync(kAllLanes, flow.bytes);

  const int early = p.hopper ? min(p.stages, slices) : 0;
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) {
    ring.expect(stage, bytes);
    ring.copy(stage, p.stage_bytes, flow, !has_rows);
    pause(p.pace);
  }
  await_previous();
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) ring.copy(stage, p.stage_bytes, flow, has_rows);

  Cursor at{0, early > 0};
#pragma unroll 1
  for (int slice = early; slice < slices; ++slice, at.advance(p.stages)) {
    if (slice >= p.stages) ring.await_free(at);
    ring.expect(at.stage, bytes);
    ring.copy(at.stage, p.stage_bytes, flow, true);
    ring.publish(at.stage);
  }
}

// Stores value(i, j) for the real outputs and rows. Rows of one parity lie `pitch` apart from
// address(row, output).
template <typename Shape, typename Address, typename Value>
__device__ __forceinline__ void store(const Product& p, int outputs, int tile, int pitch,
                                      Address address, Value value) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    const int output = tile * kTileOutputs + 8 * i + lane / 4;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int row = blockIdx.x * Shape::kRows + lane % 4 * 2 + odd;
      const int rows_left = output < outputs ? p.rows - row : 0;
      auto* first = address(row, output);
#pragma unroll
      for (int n = 0; n < Shape::kOctets; ++n) {
        const auto result = value(i, 2 * n + odd);
        if (8 * n < rows_left) first[8 * n * pitch] = result;
      }
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void multiply(const Product& p) {
  extern __shared__ __align__(128) std::byte shared[];
  release_next();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int slices = min(p.slices_per_split, p.slices - blockIdx.z * p.slices_per_split);
  Share shares[kMaxParts] = {};
  find_shares<Shape>(p, shares);
  const int warps =
      (shares[0].tiles + shares[1].tiles + shares[2].tiles + shares[3].tiles) / Shape::kTiles;
  const Ring ring(shared, p.hopper);
  ring.open(p.stages, warps);
  if (warp == warps) feed<Shape>(p, shares, ring, slices);
  if (warp >= warps) return;

  // The warps take the block's tiles in order, part by part.
  int index = warp * Shape::kTiles, which = 0;
  Share share = shares[0];
#pragma unroll
  for (int i = 1; i < kMaxParts; ++i) {
    if (index >= share.tiles) index -= share.tiles, share = shares[i], which = i;
  }
  const Part& part = p.parts[which];
  const int tile = share.first_tile + index;
  const int offset = share.offset + index * part.matrix.tile_bytes;

  // Read now, to be off the critical path at the end.
  float scales[2 * Shape::kTiles], biases[2 * Shape::kTiles];
#pragma unroll
  for (int i = 0; i < 2 * Shape::kTiles; ++i) {
    const int output = tile * kTileOutputs + lane / 4 + 8 * i;
    scales[i] = part.matrix.scales[output];
    biases[i] =
        part.bias && blockIdx.z == 0 && output < part.matrix.outputs ? part.bias[output] : 0;
  }
  await_previous();

  typename Shape::Sums sums = {};
  with_format(part.matrix.type, [&](auto tag) {
    Cursor at;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, at.advance(p.stages)) {
      const std::byte* stage = ring.data(kRingHeaderBytes + at.stage * p.stage_bytes);
      ring.await_full(at);
      multiply_slice<Shape, typename decltype(tag)::type>(stage, stage + offset, sums);
      if (slice + p.stages < slices) ring.release(at.stage);
    }
  });
  const auto result = [&](int i, int j) {
    return fmaf(sum_at<Shape>(sums, i, j), scales[i], biases[i]);
  };

  if (!p.gated.halves) {
    const auto address = [&](int row, int output) {
      return p.out.at(blockIdx.z, row, part.first_column + output);
    };
    store<Shape>(p, part.matrix.outputs, tile, p.out.columns, address, result);
    return;
  }

  auto& ups = reinterpret_cast<Crossing<Shape>*>(shared + kRingHeaderBytes)[index / Shape::kTiles];
  cross_over<Shape>(warps, which == 1, ups, result);
  if (which == 1) return;
  const auto address = [&](int row, int output) { return p.gated.at(row, output); };
  store<Shape>(p, part.matrix.outputs, tile, kTileInputs, address, [&](int i, int j) {
    return static_cast<uint16_t>(saturated_pair(apply(p.gating, result(i, j), ups[i][j][lane]), 0));
  });
}

template <typename Shape>
__global__ void __launch_bounds__((kMaxWarps + 1) * kWarp, Shape::kRegisterShares)
    multiply_kernel(const __grid_constant__ Product p) {
  if constexpr (!Shape::kGrouped || kHasGroups) multiply<Shape>(p);
}

struct ArrangeArguments {
  RowsView from, to;
  int rows;
};

constexpr int kArrangeWarps = 8;

__global__ void __launch_bounds__(kArrangeWarps* kWarp) arrange_kernel(ArrangeArguments a) {
  release_next();
  const int row = 8 * (blockIdx.x * kArrangeWarps + threadIdx.x / kWarp);
  await_previous();
  if (row < a.rows) arrange_octet(a.from.slice(blockIdx.y, row), a.to.slice(blockIdx.y, row));
}

// Spreads the jobs evenly over a whole number of blocks per multiprocessor, then sizes the ring.
template <typename Shape>
void launch(Stream& stream, Product p) {
  const int sides = p.gated.halves ? 2 : 1;
  const int warps_per_job = Shape::kGrouped ? kGroupWarps : sides;
  p.job_tiles = Shape::kTiles * warps_per_job / sides;
  int warp_bytes = 0;
  for (const Part& part : p.parts) {
    p.jobs += part.matrix.tile_count / p.job_tiles;
    warp_bytes = std::max(warp_bytes, Shape::kTiles * part.matrix.tile_bytes);
  }
  p.jobs /= sides;

  constexpr int kRowsBytes = Shape::kRows * kRowBytes;
  const int limit = stream.shared_limit() - kRingHeaderBytes;
  const int most_warps =
      std::min(kMaxWarps, (limit / Shape::kLeastStages - kRowsBytes) / warp_bytes);
  const int splits = ceil_div(p.slices, p.slices_per_split);
  const int row_blocks = ceil_div(p.rows, Shape::kRows);
  const int wave = std::max(1, stream.device().multiProcessorCount / (splits * row_blocks));
  const int blocks = std::min(p.jobs, round_up(ceil_div(p.jobs, most_warps / warps_per_job), wave));
  const int warps = ceil_div(p.jobs, blocks) * warps_per_job;

  p.stage_bytes = kRowsBytes + warps * warp_bytes;
  const int wanted = std::max(Shape::kLeastStages + 1, kRingBytes / p.stage_bytes);
  p.stages = std::min({wanted, limit / p.stage_bytes, p.slices_per_split, kMaxStages});
  p.hopper = stream.hopper();
  const size_t exchange = sizeof(typename Shape::Sums) * kWarp * warps / 2;
  const bool spread = row_blocks * blocks * splits <= stream.device().multiProcessorCount;
  // A product that follows another starts only as that one ends, and has no time to spare.
  const bool waits = spread && !p.reread && !stream.latest().claims_shared;
  if (waits && Shape::kRows <= 32 && p.stage_bytes >= kLeastPacedBytes) {
    p.pace = p.stage_bytes / kPacedBytesPerClock;
  }
  const int64_t block_bytes = int64_t{warps} * warp_bytes * p.slices;
  p.cached_blocks = row_blocks > 1 ? blocks : p.reread ? kRereadBytes / block_bytes : 0;
  stream.launch(multiply_kernel<Shape>,
                {dim3(row_blocks, blocks, splits), (warps + 1) * kWarp,
                 kRingHeaderBytes + std::max<size_t>(p.stages * p.stage_bytes, exchange), spread},
                p);
}

// Whether warpgroups can take it, and would repay the launch that arranges the rows.
bool suits_groups(const Stream& stream, const Product& p) {
  const bool one_code = !p.gated.halves || p.parts[0].matrix.type == p.parts[1].matrix.type;
  const int64_t work = int64_t{p.rows} * p.out.columns * p.slices * kTileInputs;
  return stream.has_warpgroups() && one_code && work >= kLeastGroupWork;
}

void launch_groups(Stream& stream, Product p) {
  const RowsView arranged{reinterpret_cast<uint16_t*>(
      stream.scratch(size_t{kMaxRows} * kRowBytes * p.slices, Stream::Shelf::Operand))};
  stream.launch(arrange_kernel,
                {dim3(ceil_div(p.rows, 8 * kArrangeWarps), p.slices), kArrangeWarps * kWarp},
                {p.in, arranged, p.rows});
  p.in = arranged;
  if (p.rows <= 64) return launch<GroupShape<8>>(stream, p);
  launch<GroupShape<16>>(stream, p);
}

void launch(Stream& stream, const Product& p) {
  if (p.rows <= 8) return launch<WarpShape<1, 1>>(stream, p);
  if (p.rows <= 16) return launch<WarpShape<1, 2>>(stream, p);
  if (p.rows <= 32) return launch<WarpShape<1, 4>>(stream, p);
  if (suits_groups(stream, p)) return launch_groups(stream, p);
  launch<WarpShape<2, 8>>(stream, p);
}

// Unsplit, and with nowhere to go yet.
Product product_of(const Activations& in, int rows, std::initializer_list<Linear> linears) {
  Product p{};
  p.in = view_of(in);
  p.rows = rows;
  p.slices = p.slices_per_split = ceil_div(in.width, kTileInputs);
  p.out = {nullptr, 1, rows, 0};
  for (const Linear& linear : linears) {
    if (!linear.weight) continue;
    p.parts[p.part_count++] = {view_of(*linear.weight), linear.bias, p.out.columns};
    p.reread = linear.weight->reread;
    p.out.columns += linear.weight->outputs;
  }
  return p;
}

struct CapArguments {
  float* logits;
  size_t count;
  float scale;
  float softcap;
};

__global__ void cap_kernel(CapArguments a) {
  release_next();
  await_previous();
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= a.count) return;
  const float logit = a.logits[i] * a.scale;
  a.logits[i] = a.softcap > 0 ? a.softcap * tanhf(logit / a.softcap) : logit;
}

}  // namespace

Partials multiply_split(Stream& stream, const Activations& in, int rows,
                        std::initializer_list<Linear> linears, int slices_per_split) {
  Product p = product_of(in, rows, linears);
  p.slices_per_split = slices_per_split;
  p.out.splits = ceil_div(p.slices, slices_per_split);
  p.out.values =
      reinterpret_cast<float*>(stream.scratch(sizeof(float) * p.out.splits * rows * p.out.columns));
  launch(stream, p);
  return p.out;
}

Partials multiply_split(Stream& stream, const Activations& in, int rows,
                        std::initializer_list<Linear> linears) {
  // A narrow matrix has too few tiles to keep every multiprocessor's warps busy.
  constexpr int kWarpsWanted = 6;
  const Product p = product_of(in, rows, linears);
  const int tiles = ceil_div(p.out.columns, kTileOutputs);
  int splits = 1;
  while (splits < Partials::kMaxSplits &&
         tiles * splits < kWarpsWanted * stream.device().multiProcessorCount) {
    splits *= 2;
  }
  return multiply_split(stream, in, rows, linears, std::max(2, ceil_div(p.slices, splits)));
}

void multiply_gated(Stream& stream, const Activations& in, int rows, const Linear& gate,
                    const Linear& up, const GluActivation& gating, Activations& out) {
  Product p = product_of(in, rows, {gate, up});
  p.gated = view_of(out);
  p.gating = gating;
  launch(stream, p);
}

void multiply_logits(Stream& stream, const Activations& in, int rows, const Weight& head,
                     float scale, float softcap, float* logits) {
  Product p = product_of(in, rows, {Linear{&head}});
  p.out.values = logits;
  launch(stream, p);
  if (scale == 1 && softcap <= 0) return;
  constexpr size_t kThreads = 256;
  const size_t count = static_cast<size_t>(rows) * head.outputs;
  stream.launch(cap_kernel, {dim3(ceil_div(count, kThreads)), kThreads},
                {logits, count, scale, softcap});
}

}  // namespace draftline::cuda
