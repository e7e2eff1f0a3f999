// Gemma's sandwich norms and per-layer embeddings. A block takes a row.
#include "cuda/norm/norm.h"
#include "cuda/norm/row.cuh"

namespace draftline::cuda {
namespace {

constexpr int kSandwichThreads = 384;
static_assert(kMaxSandwichWidth == 2 * 8 * kSandwichThreads);
static_assert(kMaxPerLayerEmbeddingWidth == 8 * kMaxRowThreads);

struct SandwichArguments {
  SplitKSums y;
  SandwichNorm sandwich;
  float* x;
  RmsNorm norm;
  ActivationsView out;
};

template <int Held, bool Parallel>
__global__ void DRAFTLINE_FITS_BESIDE_MATMUL(kSandwichThreads)
    sandwich_norm_kernel(SandwichArguments a) {
  using Row = RowFragment<Held, kSandwichThreads>;
  __shared__ float slots[3][kWarp];
  __shared__ __align__(16) float weights[8 * Held * kSandwichThreads];
  griddepcontrol_launch_dependents();
  const SandwichNorm& sandwich = a.sandwich;
  const int row = blockIdx.x, width = a.y.columns;
  Row::prefetch(sandwich.norm.weight, width);
  Row::start_load(a.norm.weight, width, weights);
  if constexpr (Parallel) {
    Row::prefetch(sandwich.own_norm.weight, width);
    Row::prefetch(sandwich.parallel_norm.weight, width);
  }
  griddepcontrol_wait();
  const size_t start = static_cast<size_t>(row) * width;

  Row y = Row::sum_of(a.y, row);
  if constexpr (Parallel) {
    Row both;
    both.add_normalized(y, width, sandwich.own_norm, slots[1]);
    both.add_normalized(Row::load(sandwich.parallel + start, width), width, sandwich.parallel_norm,
                        slots[2]);
    y = both;
  }
  Row x = Row::load(a.x + start, width);
  x.add_normalized(y, width, sandwich.norm, slots[0]);
  Row::each(width, [&](int i, int column) {
    x[i] = x[i] * sandwich.scale;
    x[i].store(a.x + start + column);
  });
  x.store_normalized(a.out, row, width, Row::finish_load(width, weights), a.norm.epsilon);
}

struct PerLayerEmbeddingArguments {
  SplitKSums gates;
  float scale;
  PerLayerEmbedding input;
  ActivationsView out;
};

__global__ void DRAFTLINE_FITS_BESIDE_MATMUL(kMaxRowThreads)
    per_layer_embedding_kernel(PerLayerEmbeddingArguments a) {
  using Row = RowFragment<1>;
  __shared__ float slots[kWarp];
  griddepcontrol_launch_dependents();
  const int row = blockIdx.x, width = a.gates.columns;
  Row::prefetch(a.input.norm.weight, width);
  griddepcontrol_wait();
  const size_t start = static_cast<size_t>(row) * a.input.stride;
  Vec8 gates = Row::sum_of(a.gates, row)[0] * a.scale;
  Row input = Row::load(a.input.embedded + start, width);
  input.add_normalized(Row::load(a.input.projected + start, width), width, a.input.norm, slots);
#pragma unroll
  for (float& gate : gates.v) gate /= 1 + expf(-gate * fmaf(kGelu.cubic * gate, gate, kGelu.slope));
  store_row(a.out, row, width, [&](int) { return gates * input[0]; });
}

}  // namespace

void add_sandwich_norm(Stream& stream, const SplitKSums& y, const SandwichNorm& sandwich, float* x,
                       const RmsNorm& norm, Activations& out) {
  const bool wide = out.width > 8 * kSandwichThreads;
  const auto single = wide ? sandwich_norm_kernel<2, false> : sandwich_norm_kernel<1, false>;
  const auto parallel = wide ? sandwich_norm_kernel<2, true> : sandwich_norm_kernel<1, true>;
  stream.launch(sandwich.parallel ? parallel : single,
                {dim3(y.rows), std::min(row_threads(out.width), kSandwichThreads)},
                {y, sandwich, x, norm, view_of(out)});
}

void gate_per_layer_embedding(Stream& stream, const SplitKSums& gates, float scale,
                              const PerLayerEmbedding& input, Activations& out) {
  stream.launch(per_layer_embedding_kernel, {dim3(gates.rows), row_threads(out.width)},
                {gates, scale, input, view_of(out)});
}

}  // namespace draftline::cuda
