// The matmuls on either side of latent attention, and the small kernels that apply RMSNorm and RoPE
// to their outputs. In those kernels a block has a run of up to 512 values of one row, four to a
// thread.
#include <vector>

#include "core/error.h"
#include "cuda/deepseek/latent.h"
#include "cuda/gemm/matmul.h"
#include "cuda/norm/row.cuh"

namespace draftline::cuda {
namespace {

constexpr int kRun = kMaxLatentSize;
constexpr int kThreads = kRun / 4;

// RMSNorm and then RoPE of one vector. The constructor does all that can precede the PDL wait.
class NormAndRope {
 public:
  // With no norm.weight, the norm has weights of 1.
  __device__ __forceinline__ NormAndRope(const RmsNorm& norm, const Rope& rope, int size,
                                         int column, int position)
      : weight_(norm.weight && column < size ? Vec4::load(norm.weight + column)
                                             : Vec4{{1, 1, 1, 1}}),
        low_(rope, size, column, position),
        high_(rope, size, column + 2, position),
        size_(size),
        epsilon_(norm.epsilon) {}

  __device__ __forceinline__ Vec4 rotated(Vec4 x) const {
    low_.apply(x.v[0], x.v[1]);
    high_.apply(x.v[2], x.v[3]);
    // An infinity could give a score of -infinity, which would pass for a masked key.
#pragma unroll
    for (float& value : x.v) value = fabsf(value) < kFp16Overflow ? value : NAN;
    return x;
  }

  // Called by the whole block, with zeros from the threads past the vector's end.
  __device__ __forceinline__ Vec4 operator()(const Vec4& x) const {
    __shared__ float slots[kWarp];
    const float squares = block_reduce(sum_of_squares(x), slots, Sum{});
    return rotated(x * inverse_rms(squares, size_, epsilon_) * weight_);
  }

 private:
  Vec4 weight_;
  RopePair low_, high_;
  int size_;
  float epsilon_;
};

struct RowArguments {
  SplitKSums projected;
  LatentLayer layer;
  const Row* rows;
  int rank;
  ActivationsView low_rank, heads, index_heads;
  float* index_weights;
};

__device__ __forceinline__ void store_window_row(const RowArguments& a, int row, Row own) {
  const LatentLayer& layer = a.layer;
  const int size = layer.size(), column = 4 * threadIdx.x;
  const NormAndRope norm_and_rope(layer.latent_norm, layer.rope, size, column, own.position);
  auto* kept = reinterpret_cast<uint16_t*>(layer.window.row(own.pages, own.position));
  griddepcontrol_wait();
  const Vec4 latent =
      norm_and_rope(column < size ? sum_splits_vec<4>(a.projected, row, column) : Vec4{});
  if (kept && column < size) latent.store(kept + column);
}

// Each run's block finds the sum of squares for itself.
__device__ __forceinline__ void store_low_rank(const RowArguments& a, int row, int column) {
  const RmsNorm& norm = a.layer.query_norm;
  const Vec4 weight = column < a.rank ? Vec4::load(norm.weight + column) : Vec4{};
  griddepcontrol_wait();
  Vec4 own{};
  float2 squares{};
#pragma unroll 1
  for (int other = 4 * threadIdx.x; other < a.rank; other += kRun) {
    const Vec4 values = sum_splits_vec<4>(a.projected, row, a.layer.size() + other);
    squares.x += sum_of_squares(values);
    squares.y += sum_of_squares(values * Vec4::load(norm.weight + other));
    if (other == column) own = values;
  }
  const float scale = begin_normalized_row(squares, a.rank, norm.epsilon, a.low_rank, row);
  if (column < a.rank) (own * scale * weight).store(a.low_rank, row, column);
}

__device__ __forceinline__ void store_compressor_state(const RowArguments& a, int row, Row own,
                                                       int column) {
  const LatentLayer& layer = a.layer;
  const int width = layer.compressor_state_width(), heads = layer.indexer.heads;
  if (column >= width + heads) return;
  Vec4 sum{};
  float* kept = nullptr;
  if (column < width) {
    sum = Vec4::load(layer.position_bias + own.position % layer.compressor.rows.ratio * width +
                     column);
    kept = reinterpret_cast<float*>(layer.compressor_state.row(own.pages, own.position)) + column;
  } else {
    kept = a.index_weights + row * heads + (column - width);
  }
  griddepcontrol_wait();
  sum.add(1, sum_splits_vec<4>(a.projected, row, layer.size() + a.rank + column));
  sum.store(kept);
}

// The matmul's outputs are the latent row, the low-rank query, and the compressors' inputs.
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ RowArguments a) {
  griddepcontrol_launch_dependents();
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
  const NormAndRope norm_and_rope(compressor.norm, layer.rope, size, column,
                                  closer.position + 1 - ratio);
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
  griddepcontrol_wait();

  SoftmaxPooling pools[4];
#pragma unroll 1
  for (int slot = first; slot < end; slot += 4) {
    const float* at = find(slot);
    Vec4 values[4], scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = Vec4::load(at + i * stride);
      scores[i] = Vec4::load(at + i * stride + compressor.width());
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) pools[i % 4].add(values[i / 4].v[i % 4], scores[i / 4].v[i % 4]);
  }
  const Vec4 pooled = norm_and_rope(
      column < size ? Vec4{{pools[0].mean(), pools[1].mean(), pools[2].mean(), pools[3].mean()}}
                    : Vec4{});
  if (column < size) pooled.store(kept + column);
}

// The matmul's outputs are the heads' queries, then the indexer's. Compressed rows are pooled here,
// because the compressor state is complete only once store_kernel has ended.
__global__ void __launch_bounds__(kThreads) query_kernel(const __grid_constant__ RowArguments a) {
  griddepcontrol_launch_dependents();
  const LatentLayer& layer = a.layer;
  const int row = blockIdx.y, head = static_cast<int>(blockIdx.x) - 2, size = layer.size();
  const Row own = a.rows[row];
  if (head < 0) return close_block(layer, head == -2 ? layer.compressor : layer.indexer.keys, own);

  if (head < layer.heads) {
    const int column = 4 * threadIdx.x, first = head * size;
    const NormAndRope norm_and_rope({nullptr, layer.query_norm.epsilon}, layer.rope, size, column,
                                    own.position);
    griddepcontrol_wait();
    const Vec4 query =
        norm_and_rope(column < size ? sum_splits_vec<4>(a.projected, row, first + column) : Vec4{});
    if (column < size) query.store(a.heads, row, first + column);
    return;
  }

  const int key_size = layer.indexer.keys.size();
  const int column = (head - layer.heads) * kRun + 4 * threadIdx.x;
  if (column >= layer.indexer.heads * key_size) return;
  const NormAndRope norm_and_rope({}, layer.rope, key_size, column % key_size, own.position);
  griddepcontrol_wait();
  norm_and_rope.rotated(sum_splits_vec<4>(a.projected, row, layer.heads * size + column))
      .store(a.index_heads, row, column);
}

struct GroupArguments {
  SplitKSums projected;
  int splits;  // of each group
  int width;
  ActivationsView out;
};

// A block takes a whole row, whose L2 norm gives its scale.
__global__ void __launch_bounds__(kMaxRowThreads) gather_groups_kernel(GroupArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int row = blockIdx.x, outputs = a.projected.columns;
  store_row(a.out, row, a.width, [&](int column) {
    const int first_split = column / outputs * a.splits;
    return sum_splits_vec<8>(a.projected, row, column % outputs, first_split, a.splits);
  });
}

}  // namespace

void CudaLatentOps::project(const Activations& in, const LatentLayer& layer,
                            const ForwardBatch& batch, const LatentQueries& q) {
  const int rows = batch.row_count;
  const auto outputs = [](const Weight* weight) { return weight ? weight->outputs : 0; };
  const auto view = [](const Activations* each) {
    return each ? view_of(*each) : ActivationsView{};
  };
  RowArguments a{
      matmul_split_k(stream_, in, rows,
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

  a.projected = matmul_split_k(stream_, *q.low_rank, rows,
                               {Linear{layer.query_up}, Linear{layer.indexer.query_up}});
  const int queries = 2 + layer.heads + ceil_div(outputs(layer.indexer.query_up), kRun);
  stream_.launch(query_kernel, {dim3(queries, rows), kThreads}, a);
}

std::string CudaLatentOps::groups_refusal(const Tensor& matrix) {
  if (matrix.columns() % kTileInputs == 0) return "";
  return concat("tensor ", matrix.name, " has rows of ", matrix.columns(),
                " values; CUDA needs a multiple of ", kTileInputs);
}

// The groups' matrices are joined along K. A matmul that is split at the joins then leaves each
// group's outputs in splits of its own.
std::unique_ptr<Weight> CudaLatentOps::load_groups(const Tensor& matrix, int groups) {
  if (const std::string refusal = groups_refusal(matrix); !refusal.empty()) {
    fail(Fault::Unsupported, refusal);
  }
  const int64_t outputs = matrix.rows() / groups;
  std::vector<std::byte> bytes;
  bytes.reserve(matrix.data.size());
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t row = output; row < matrix.rows(); row += outputs) {
      bytes.insert(bytes.end(), matrix.row(row), matrix.row(row + 1));
    }
  }
  return repack(stream_, {matrix.name,
                          matrix.type,
                          {matrix.columns() * groups, outputs, 1, 1},
                          2,
                          bytes,
                          matrix.scales});
}

void CudaLatentOps::project_groups(const Activations& in, const Weight& weight, int groups,
                                   int rows, Activations& out) {
  const int k_tiles = in.width / groups / kTileInputs;
  const int splits = k_tiles % 4 == 0 ? 2 : 1;
  stream_.launch(gather_groups_kernel, {dim3(rows), row_threads(out.width)},
                 {matmul_split_k(stream_, in, rows, {Linear{&weight}}, k_tiles / splits), splits,
                  out.width, view_of(out)});
}

}  // namespace draftline::cuda
