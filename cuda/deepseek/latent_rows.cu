// The products on either side of latent attention, and the small kernels that finish them. In those
// a block has a run of up to 512 values of one row, four to a thread.
#include <vector>

#include "core/error.h"
#include "cuda/common/vec4.cuh"
#include "cuda/deepseek/latent.h"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kRun = kMaxLatentSize;
constexpr int kThreads = kRun / 4;

// The norm and rotation of a vector, whose constants are ready before its values are.
class Finish {
 public:
  // With no norm.weight, the norm has weights of 1.
  __device__ __forceinline__ Finish(const RmsNorm& norm, const Rope& rope, int size, int column,
                                    int position)
      : weight_(norm.weight && column < size ? Quad::load(norm.weight + column)
                                             : Quad{{1, 1, 1, 1}}),
        low_(rope, size, column, position),
        high_(rope, size, column + 2, position),
        size_(size),
        epsilon_(norm.epsilon) {}

  __device__ __forceinline__ Quad rotated(Quad x) const {
    low_.apply(x.v[0], x.v[1]);
    high_.apply(x.v[2], x.v[3]);
    return x;
  }

  // Called by the whole block, with zeros from the threads past the vector's end.
  __device__ __forceinline__ Quad operator()(const Quad& x) const {
    return rotated(x.scaled(inverse_rms(x.squares(), size_, epsilon_), weight_));
  }

  __device__ __forceinline__ static float inverse_rms(float squares, int size, float epsilon) {
    __shared__ float slots[kWarp];
    return rsqrtf(reduce_block(squares, slots, Sum{}) / size + epsilon);
  }

 private:
  Quad weight_;
  RopePair low_, high_;
  int size_;
  float epsilon_;
};

struct RowArguments {
  Partials products;
  LatentLayer layer;
  const Row* rows;
  int rank;
  RowsView low_rank, heads, index_heads;
  float* index_weights;
};

__device__ __forceinline__ void store_window_row(const RowArguments& a, int row, Row own) {
  const LatentLayer& layer = a.layer;
  const int size = layer.size(), column = 4 * threadIdx.x;
  const Finish finish(layer.latent_norm, layer.rope, size, column, own.position);
  auto* kept = reinterpret_cast<uint16_t*>(layer.window.row(own.pages, own.position));
  await_previous();
  const Quad latent = finish(column < size ? Quad::total(a.products, row, column) : Quad{});
  if (kept && column < size) latent.store(kept + column);
}

// Each run's block finds the sum of squares for itself.
__device__ __forceinline__ void store_low_rank(const RowArguments& a, int row, int column) {
  const RmsNorm& norm = a.layer.query_norm;
  const Quad weight = column < a.rank ? Quad::load(norm.weight + column) : Quad{};
  await_previous();
  Quad own{};
  float squares = 0;
#pragma unroll 1
  for (int other = 4 * threadIdx.x; other < a.rank; other += kRun) {
    const Quad values = Quad::total(a.products, row, a.layer.size() + other);
    squares += values.squares();
    if (other == column) own = values;
  }
  const float scale = Finish::inverse_rms(squares, a.rank, norm.epsilon);
  if (column < a.rank) own.scaled(scale, weight).store(a.low_rank.at(row, column));
}

__device__ __forceinline__ void store_compressor_state(const RowArguments& a, int row, Row own,
                                                       int column) {
  const LatentLayer& layer = a.layer;
  const int width = layer.compressor_state_width(), heads = layer.indexer.heads;
  if (column >= width + heads) return;
  Quad sum{};
  float* kept = nullptr;
  if (column < width) {
    sum = Quad::load(layer.position_bias + own.position % layer.compressor.rows.ratio * width +
                     column);
    kept = reinterpret_cast<float*>(layer.compressor_state.row(own.pages, own.position)) + column;
  } else {
    kept = a.index_weights + row * heads + (column - width);
  }
  await_previous();
  sum.add(1, Quad::total(a.products, row, layer.size() + a.rank + column));
  sum.store(kept);
}

// The products are the latent row, the low-rank query, and the compressors' inputs.
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ RowArguments a) {
  release_next();
  const int row = blockIdx.y, run = static_cast<int>(blockIdx.x) - 1;
  const int rank_runs = ceil_div(a.rank, kRun);
  if (run < 0) return store_window_row(a, row, a.rows[row]);
  if (run < rank_runs) return store_low_rank(a, row, run * kRun + 4 * threadIdx.x);
  store_compressor_state(a, row, a.rows[row], (run - rank_runs) * kRun + 4 * threadIdx.x);
}

__device__ __forceinline__ void close_block(const LatentLayer& layer, const Compressor& compressor,
                                            Row closer) {
  if (!compressor.closes(closer.position)) return;
  const int size = compressor.size(), ratio = compressor.rows.ratio, column = 4 * threadIdx.x;
  const Finish finish(compressor.norm, layer.rope, size, column, closer.position + 1 - ratio);
  auto* kept =
      reinterpret_cast<uint16_t*>(compressor.rows.row(closer.pages, closer.position / ratio));
  const int first = compressor.first_slot(closer.position), stride = layer.compressor_state_width();
  const int end = column < size ? closer.position + 1 : first;
  // Four slots from a multiple of four are in one page and one block.
  const auto find = [&](int slot) {
    return reinterpret_cast<const float*>(layer.compressor_state.row(closer.pages, slot)) +
           compressor.first_value(slot, closer.position) + column;
  };
#pragma unroll 1
  for (int slot = first; slot < end; slot += 4) {
    const float* own = find(slot) + threadIdx.x % 4 * stride - threadIdx.x % 4 * 4;
    prefetch_l2(own), prefetch_l2(own + compressor.width());
  }
  await_previous();

  SoftmaxPooling pools[4];
#pragma unroll 1
  for (int slot = first; slot < end; slot += 4) {
    const float* at = find(slot);
    Quad values[4], scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = Quad::load(at + i * stride);
      scores[i] = Quad::load(at + i * stride + compressor.width());
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) pools[i % 4].add(values[i / 4].v[i % 4], scores[i / 4].v[i % 4]);
  }
  const Quad pooled = finish(
      column < size ? Quad{{pools[0].mean(), pools[1].mean(), pools[2].mean(), pools[3].mean()}}
                    : Quad{});
  if (column < size) pooled.store(kept + column);
}

// The products are the heads' queries, then the indexer's. Blocks are closed here because the
// frontier is complete only once store_kernel has ended.
__global__ void __launch_bounds__(kThreads) query_kernel(const __grid_constant__ RowArguments a) {
  release_next();
  const LatentLayer& layer = a.layer;
  const int row = blockIdx.y, head = static_cast<int>(blockIdx.x) - 2, size = layer.size();
  const Row own = a.rows[row];
  if (head < 0) return close_block(layer, head == -2 ? layer.compressor : layer.indexer.keys, own);

  if (head < layer.heads) {
    const int column = 4 * threadIdx.x, first = head * size;
    const Finish finish({nullptr, layer.query_norm.epsilon}, layer.rope, size, column,
                        own.position);
    await_previous();
    const Quad query =
        finish(column < size ? Quad::total(a.products, row, first + column) : Quad{});
    if (column < size) query.store(a.heads.at(row, first + column));
    return;
  }

  const int key_size = layer.indexer.keys.size();
  const int column = (head - layer.heads) * kRun + 4 * threadIdx.x;
  if (column >= layer.indexer.heads * key_size) return;
  const Finish finish({}, layer.rope, key_size, column % key_size, own.position);
  await_previous();
  finish.rotated(Quad::total(a.products, row, layer.heads * size + column))
      .store(a.index_heads.at(row, column));
}

struct GroupArguments {
  Partials products;
  int splits;  // of each group
  int width;
  RowsView out;
};

__global__ void __launch_bounds__(kThreads) group_kernel(GroupArguments a) {
  release_next();
  await_previous();
  const int row = blockIdx.y, column = blockIdx.x * kRun + 4 * threadIdx.x;
  if (column >= a.width) return;
  const int outputs = a.products.columns;
  Quad::total(a.products, row, column % outputs, column / outputs * a.splits, a.splits)
      .store(a.out.at(row, column));
}

}  // namespace

void CudaLatentOps::project(const Activations& in, const LatentLayer& layer,
                            const ForwardBatch& batch, const LatentQueries& q) {
  const int rows = batch.row_count;
  const auto outputs = [](const Weight* weight) { return weight ? weight->outputs : 0; };
  const auto view = [](const Activations* each) { return each ? view_of(*each) : RowsView{}; };
  RowArguments a{
      multiply_split(stream_, in, rows,
                     {Linear{layer.latent}, Linear{layer.query_down}, Linear{layer.compressing}}),
      layer,
      batch.rows,
      outputs(layer.query_down),
      view(q.low_rank),
      view(q.heads),
      view(q.index_heads),
      q.index_weights};
  const int stores = 1 + ceil_div(a.rank, kRun) + ceil_div(outputs(layer.compressing), kRun);
  stream_.launch(store_kernel, {dim3(stores, rows), kThreads}, a);
  if (!layer.query_down) return;

  a.products = multiply_split(stream_, *q.low_rank, rows,
                              {Linear{layer.query_up}, Linear{layer.indexer.query_up}});
  const int queries = 2 + layer.heads + ceil_div(outputs(layer.indexer.query_up), kRun);
  stream_.launch(query_kernel, {dim3(queries, rows), kThreads}, a);
}

// The groups' matrices go side by side. A product that is split between them then leaves each
// group's outputs in splits of its own.
std::unique_ptr<Weight> CudaLatentOps::load_groups(const Tensor& matrix, int groups) {
  if (matrix.columns() % kTileInputs != 0) {
    fail(Fault::Unsupported, "tensor ", matrix.name, " has rows of ", matrix.columns(),
         " values; CUDA needs a multiple of ", kTileInputs);
  }
  const int64_t outputs = matrix.rows() / groups;
  std::vector<std::byte> bytes;
  bytes.reserve(matrix.data.size());
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t row = output; row < matrix.rows(); row += outputs) {
      bytes.insert(bytes.end(), matrix.row(row), matrix.row(row + 1));
    }
  }
  return repack(stream_,
                {matrix.name, matrix.type, {matrix.columns() * groups, outputs, 1, 1}, 2, bytes});
}

void CudaLatentOps::project_groups(const Activations& in, const Weight& weight, int groups,
                                   int rows, Activations& out) {
  const int slices = in.width / groups / kTileInputs;
  const int splits = slices % 4 == 0 ? 2 : 1;
  stream_.launch(group_kernel, {dim3(ceil_div(out.width, kRun), rows), kThreads},
                 {multiply_split(stream_, in, rows, {Linear{&weight}}, slices / splits), splits,
                  out.width, view_of(out)});
}

}  // namespace draftline::cuda
