// Repacks GGUF matrices into tiles, on the GPU, and looks embeddings up in the result.
#include <algorithm>
#include <cstring>

#include "cuda/common/reduce.cuh"
#include "cuda/gemm/dequantize_row.cuh"
#include "cuda/gemm/formats.cuh"
#include "cuda/gemm/matmul.h"
#include "cuda/gemm/weight_bytes.h"
#include "quant/read_group.h"

namespace draftline::cuda {

// One copy of every type's reader serves all the formats.
__device__ __noinline__ Group Source::read(int group) const {
  if (!has(group)) return {};
  Group read = read_group(type, row, group);
  read.d *= levels_of(type).step;
  return read;
}

namespace {

static_assert(std::ranges::all_of(kSupportedTypes, [](DType type) {
  return with_format(type, [](auto tag) { return decltype(tag)::type::kBytes; }) ==
         cuda_tile_bytes(type);
}));

constexpr int kThreads = 256;
constexpr size_t kUploadBytes = size_t{32} << 20;
constexpr int kGroupsPerKTile = kTileInputs / kGroup;

struct RepackArguments {
  const std::byte* source;  // the matrix's rows from first_tile on
  size_t row_bytes;
  int inputs;
  int first_tile;
  WeightView matrix;
  std::byte* tiles;      // from first_tile on
  size_t k_tile_stride;  // of `tiles`, in bytes
  float* scales;
  float* tile_norms;
  const float* tensor_scales;  // Tensor::scales, or null
  int outputs_per_scale;
};

// The power of two that brings `magnitude` to between 2^14 and 2^15, near the top of fp16.
__device__ float fitting_power(float magnitude) {
  if (magnitude == 0 || !isfinite(magnitude)) return 1;
  return ldexpf(1, min(14 - ilogbf(magnitude), 100));
}

// The sum of the squares of a packed tile's weights, for the lane's top and bottom outputs.
template <typename Format>
__device__ float2 add_squares(const std::byte* tile, int lane, float2 sums) {
  Format format;
  format.load(tile, lane);
  const auto add = [](uint32_t word, float& sum) {
    const float2 pair = __half22float2(as_pair(word));
    sum = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sum));
  };
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Quarter q = format.quarter(quarter);
#pragma unroll
    for (int p = 0; p < 4; ++p) add(q.top[p], sums.x), add(q.bottom[p], sums.y);
  }
  return sums;
}

// A block packs 16 outputs, and its warps take the K tiles in turn.
template <typename Format>
__global__ void __launch_bounds__(kThreads) repack_kernel(RepackArguments a) {
  __shared__ uint32_t largest[kTileOutputs];  // non-negative floats, which order as their bits do
  __shared__ float squares[kThreads / kWarp][kTileOutputs];
  const int lane = threadIdx.x % kWarp;
  const int tile = a.first_tile + blockIdx.x;
  const int k_tiles = ceil_div(a.inputs, kTileInputs);
  if (threadIdx.x < kTileOutputs) largest[threadIdx.x] = 0;
  griddepcontrol_wait();
  __syncthreads();

  Source sources[2];
#pragma unroll
  for (int bottom = 0; bottom < 2; ++bottom) {
    const int row = lane / 4 + 8 * bottom;
    const bool valid = tile * kTileOutputs + row < a.matrix.outputs;
    const std::byte* start = a.source + (blockIdx.x * kTileOutputs + row) * a.row_bytes;
    sources[bottom] = {a.matrix.type, valid ? start : nullptr, a.inputs / kGroup};
    float magnitude = 0;
    for (int k_tile = threadIdx.x / kWarp; k_tile < k_tiles; k_tile += kThreads / kWarp) {
      const int group = k_tile * kGroupsPerKTile + lane % 4;
      magnitude = fmaxf(magnitude, Format::magnitude(sources[bottom], group));
    }
    atomicMax(&largest[row], bits_of(magnitude));
  }
  __syncthreads();

  const float powers[2] = {fitting_power(float_of(largest[lane / 4])),
                           fitting_power(float_of(largest[lane / 4 + 8]))};
  float2 sums{};
  for (int k_tile = threadIdx.x / kWarp; k_tile < k_tiles; k_tile += kThreads / kWarp) {
    std::byte* packed = a.tiles + k_tile * a.k_tile_stride + a.matrix.offset(0, blockIdx.x);
    Format::pack(packed, lane, sources, k_tile * kGroupsPerKTile + lane % 4, powers);
    __syncwarp();
    sums = add_squares<Format>(packed, lane, sums);
  }
  sums = warp_reduce<4>(sums, Sum{});
  if (lane % 4 == 0) {
    squares[threadIdx.x / kWarp][lane / 4] = sums.x;
    squares[threadIdx.x / kWarp][lane / 4 + 8] = sums.y;
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;

  const int output = lane % kTileOutputs;
  float scale = 1 / (fitting_power(float_of(largest[output])) * Format::unit(output >= 8));
  if (const int index = tile * kTileOutputs + output; a.tensor_scales && index < a.matrix.outputs) {
    scale *= a.tensor_scales[index / a.outputs_per_scale];
  }
  if (lane < kTileOutputs) a.scales[tile * kTileOutputs + output] = scale;
  float sum = 0;
  for (const auto& own : squares) sum += own[output];
  // A weight that is not finite spoils its own output, and must not spoil every row's bound.
  float norm = sqrtf(sum) * fabsf(scale);
  norm = warp_reduce(isfinite(norm) ? norm : 0, Max{});
  if (lane == 0) a.tile_norms[tile] = norm;
}

struct EmbedArguments {
  WeightView table;
  int width;
  const int32_t* tokens;
  float scale;
  float* x;
};

template <typename Format>
__global__ void __launch_bounds__(kThreads) embed_kernel(EmbedArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  float* out = a.x + size_t{blockIdx.x} * a.width;
  const int token = max(a.tokens[blockIdx.x], 0);  // a draft model may have sampled kNoToken
  dequantize_row<Format>(a.table, a.width, token, a.scale,
                         [&](int column, const Vec8& values) { values.store(out + column); });
}

}  // namespace

std::unique_ptr<Weight> repack(Stream& stream, const Tensor& matrix, Prefetcher* prefetcher) {
  auto weight = std::make_unique<PackedWeight>(static_cast<int>(matrix.rows()),
                                               static_cast<int>(matrix.columns()));
  WeightView& view = weight->view;
  view.type = matrix.type;
  view.outputs = weight->outputs;
  view.tile_count = round_up(ceil_div(view.outputs, kTileOutputs), 4);
  view.tile_bytes = cuda_tile_bytes(view.type);
  weight->prefetcher = prefetcher;
  if (prefetcher) {
    weight->tiles = stream.allocate_pinned(weight->tile_bytes(), view.tiles);
  } else {
    weight->tiles = stream.allocate(weight->tile_bytes());
    view.tiles = weight->tiles.get();
  }
  weight->scales = stream.allocate(sizeof(float) * view.tile_count * kTileOutputs);
  auto* scales = reinterpret_cast<float*>(weight->scales.get());
  view.scales = scales;
  weight->tile_norms.resize(view.tile_count);
  const size_t norm_bytes = sizeof(float) * view.tile_count;
  const Memory norms = stream.allocate(norm_bytes);
  Memory tensor_scales;
  if (const size_t bytes = sizeof(float) * matrix.scales.size(); bytes > 0) {
    tensor_scales = stream.allocate(bytes);
    stream.upload(tensor_scales.get(), matrix.scales.data(), bytes);
  }

  const auto kernel =
      with_format(view.type, [](auto tag) { return &repack_kernel<typename decltype(tag)::type>; });
  const int batch = static_cast<int>(ceil_div(kUploadBytes, matrix.row_bytes() * kTileOutputs));
  for (int tile = 0; tile * kTileOutputs < view.outputs; tile += batch) {
    const int rows = std::min(batch * kTileOutputs, view.outputs - tile * kTileOutputs);
    std::byte* staged = stream.workspace(rows * matrix.row_bytes());
    stream.upload(staged, matrix.row(tile * kTileOutputs), rows * matrix.row_bytes());
    const int tiles = ceil_div(rows, kTileOutputs), k_tiles = ceil_div(weight->inputs, kTileInputs);
    std::byte* first = weight->tiles.get() + view.offset(0, tile);
    // Tiles for the host are packed on the GPU, a batch at a time.
    const size_t stride = prefetcher ? view.offset(0, tiles) : view.offset(1, 0);
    std::byte* packed =
        prefetcher ? stream.workspace(stride * k_tiles, Stream::Workspace::Repacked) : first;
    stream.launch(
        kernel, {dim3(tiles), kThreads},
        {staged, matrix.row_bytes(), weight->inputs, tile, view, packed, stride, scales,
         reinterpret_cast<float*>(norms.get()), reinterpret_cast<float*>(tensor_scales.get()),
         static_cast<int>(matrix.shape[1])});
    if (prefetcher) stream.scatter_to_host(first, view.offset(1, 0), packed, stride, k_tiles);
  }
  // This also synchronizes, as it must: under PDL a matmul reads weights before it waits.
  std::memcpy(weight->tile_norms.data(), stream.fetch(norms.get(), norm_bytes), norm_bytes);
  return weight;
}

void embed(Stream& stream, const Weight& table, const int32_t* tokens, int rows, float scale,
           float* x) {
  const WeightView& view = view_of(table);
  const auto kernel =
      with_format(view.type, [](auto tag) { return &embed_kernel<typename decltype(tag)::type>; });
  stream.launch(kernel, {dim3(rows), kThreads}, {view, table.inputs, tokens, scale, x});
}

}  // namespace draftline::cuda
