// Repacks GGUF matrices into tiles, on the GPU, and looks embeddings up in the result.
#include <algorithm>

#include "cuda/gemm/formats.cuh"
#include "cuda/gemm/lookup.cuh"
#include "cuda/gemm/weight_bytes.h"
#include "cuda/runtime/kernels.h"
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
constexpr int kGroupsPerSlice = kTileInputs / kGroup;

struct RepackArguments {
  const std::byte* source;  // the matrix's rows from first_tile on
  size_t row_bytes;
  int inputs;
  int first_tile;
  MatrixView matrix;
  std::byte* tiles;
  float* scales;
};

// The power of two that brings `magnitude` to between 2^14 and 2^15.
__device__ float fitting_power(float magnitude) {
  if (magnitude == 0 || !isfinite(magnitude)) return 1;
  return ldexpf(1, min(14 - ilogbf(magnitude), 100));
}

// A block packs one tile's outputs; its warps take the slices in turn.
template <typename Format>
__global__ void __launch_bounds__(kThreads) repack_kernel(RepackArguments a) {
  __shared__ uint32_t largest[kTileOutputs];  // non-negative floats, which order as their bits do
  const int lane = threadIdx.x % kWarp;
  const int tile = a.first_tile + blockIdx.x;
  const int slices = ceil_div(a.inputs, kTileInputs);
  if (threadIdx.x < kTileOutputs) largest[threadIdx.x] = 0;
  await_previous();
  __syncthreads();

  Source sources[2];
#pragma unroll
  for (int bottom = 0; bottom < 2; ++bottom) {
    const int row = lane / 4 + 8 * bottom;
    const bool real = tile * kTileOutputs + row < a.matrix.outputs;
    const std::byte* start = a.source + (blockIdx.x * kTileOutputs + row) * a.row_bytes;
    sources[bottom] = {a.matrix.type, real ? start : nullptr, a.inputs / kGroup};
    float magnitude = 0;
    for (int slice = threadIdx.x / kWarp; slice < slices; slice += kThreads / kWarp) {
      const int group = slice * kGroupsPerSlice + lane % 4;
      magnitude = fmaxf(magnitude, Format::magnitude(sources[bottom], group));
    }
    atomicMax(&largest[row], bits_of(magnitude));
  }
  __syncthreads();

  const float powers[2] = {fitting_power(float_of(largest[lane / 4])),
                           fitting_power(float_of(largest[lane / 4 + 8]))};
  for (int slice = threadIdx.x / kWarp; slice < slices; slice += kThreads / kWarp) {
    Format::pack(a.tiles + a.matrix.offset(slice, tile), lane, sources,
                 slice * kGroupsPerSlice + lane % 4, powers);
  }
  if (threadIdx.x < kTileOutputs) {
    const float power = fitting_power(float_of(largest[threadIdx.x]));
    a.scales[tile * kTileOutputs + threadIdx.x] = 1 / (power * Format::unit(threadIdx.x >= 8));
  }
}

struct EmbedArguments {
  MatrixView table;
  int width;
  const int32_t* tokens;
  float scale;
  float* x;
};

template <typename Format>
__global__ void __launch_bounds__(kThreads) embed_kernel(EmbedArguments a) {
  release_next();
  await_previous();
  auto* out = reinterpret_cast<float4*>(a.x + size_t{blockIdx.x} * a.width);
  look_up<Format>(a.table, a.width, a.tokens[blockIdx.x], a.scale,
                  [&](int column, float4 low, float4 high) {
                    out[column / 4] = low, out[column / 4 + 1] = high;
                  });
}

}  // namespace

std::unique_ptr<Weight> repack(Stream& stream, const Tensor& matrix) {
  auto weight = std::make_unique<PackedWeight>(static_cast<int>(matrix.rows()),
                                               static_cast<int>(matrix.columns()));
  MatrixView& view = weight->view;
  view.type = matrix.type;
  view.outputs = weight->outputs;
  view.tile_count = round_up(ceil_div(view.outputs, kTileOutputs), 4);
  view.tile_bytes = cuda_tile_bytes(view.type);
  weight->tiles = stream.allocate(view.offset(ceil_div(weight->inputs, kTileInputs), 0));
  weight->scales = stream.allocate(sizeof(float) * view.tile_count * kTileOutputs);
  auto* scales = reinterpret_cast<float*>(weight->scales.get());
  view.tiles = weight->tiles.get();
  view.scales = scales;

  const auto kernel =
      with_format(view.type, [](auto tag) { return &repack_kernel<typename decltype(tag)::type>; });
  const int batch = static_cast<int>(ceil_div(kUploadBytes, matrix.row_bytes() * kTileOutputs));
  for (int tile = 0; tile * kTileOutputs < view.outputs; tile += batch) {
    const int rows = std::min(batch * kTileOutputs, view.outputs - tile * kTileOutputs);
    std::byte* staged = stream.scratch(rows * matrix.row_bytes());
    stream.upload(staged, matrix.row(tile * kTileOutputs), rows * matrix.row_bytes());
    stream.launch(
        kernel, {dim3(ceil_div(rows, kTileOutputs)), kThreads},
        {staged, matrix.row_bytes(), weight->inputs, tile, view, weight->tiles.get(), scales});
  }
  stream.fetch(nullptr, 0);  // products read weights without waiting for the kernel before them
  return weight;
}

void embed(Stream& stream, const Weight& table, const int32_t* tokens, int rows, float scale,
           float* x) {
  const MatrixView& view = view_of(table);
  const auto kernel =
      with_format(view.type, [](auto tag) { return &embed_kernel<typename decltype(tag)::type>; });
  stream.launch(kernel, {dim3(rows), kThreads}, {view, table.inputs, tokens, scale, x});
}

}  // namespace draftline::cuda
