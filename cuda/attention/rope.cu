// Turns the query, key and value products into queries and cache entries: norms, RoPE, the store.
#include "cuda/common/head_size.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

struct RotateArguments {
  Partials qkv;
  QkvProjection projection;
  int q_heads;  // that were projected, counting each gate as one
  int kv_heads;
  Attention attention;
  const Row* rows;
  Queries q;
};

// A warp finishes one head of one row. Lanes hold elements lane, lane + 32, ...
template <int D>
__global__ void __launch_bounds__(kThreads) rotate_kernel(RotateArguments a) {
  constexpr int kEach = D / kWarp;
  __shared__ float heads[kWarps][D];
  release_next();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int row = blockIdx.y, head = blockIdx.x * kWarps + warp;
  const int kv = head - a.q_heads;  // keys, then values
  const bool is_value = kv >= a.kv_heads, is_gate = kv < 0 && a.q.gates && head % 2;
  const int source = is_value && !a.projection.v.weight ? head - a.kv_heads : head;
  const Rope& rope = a.projection.rope;
  RmsNorm norm = is_value ? a.projection.v_norm : a.projection.k_norm;
  if (kv < 0) norm = is_gate ? RmsNorm{} : a.projection.q_norm;
  const Row where = a.rows[row];
  auto* page = reinterpret_cast<half*>(a.attention.page(where.pages, where.position));

  float weight[kEach], cosine[kEach], sine[kEach];
  int partner[kEach];
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int i = lane + e * kWarp, pairs = rope.pairs;
    weight[e] = norm.weight ? norm.weight[i] : 1;
    cosine[e] = 1, sine[e] = 0, partner[e] = i;
    if (is_value || is_gate || i >= 2 * pairs) continue;
    const bool second = rope.interleaved ? i % 2 : i >= pairs;
    const int pair = rope.interleaved ? i / 2 : i - second * pairs;
    partner[e] = i + (second ? -1 : 1) * (rope.interleaved ? 1 : pairs);
    sincosf(static_cast<float>(where.position) * rope.frequencies[pair], &sine[e], &cosine[e]);
    cosine[e] *= rope.attention_factor;
    sine[e] *= second ? rope.attention_factor : -rope.attention_factor;
  }
  const float* sums = a.qkv.at(0, row, source * D + lane);
  const int stride = a.qkv.rows * a.qkv.columns;
  const int splits = kv < 2 * a.kv_heads ? a.qkv.splits : 0;
  const size_t own = static_cast<size_t>(row) * a.attention.heads + (a.q.gates ? head / 2 : head);
  float* query = (is_gate ? a.q.gates : a.q.values) + own * D + lane;
  half* entry = page +
                cache_offset(D, kv - is_value * a.kv_heads, is_value, where.position % kPageSize) +
                lane;
  const bool cached = kv >= 0 && page;
  await_previous();
  if (splits == 0) return;

  // The loads of a few splits are in flight together.
  constexpr int kTogether = D <= 128 ? 4 : 2;
  float x[kEach] = {}, squares = 0;
#pragma unroll 1
  for (int first = 0; first < splits; first += kTogether) {
    float parts[kTogether][kEach];
#pragma unroll
    for (int i = 0; i < kTogether; ++i, sums += stride) {
#pragma unroll
      for (int e = 0; e < kEach; ++e) parts[i][e] = first + i < splits ? sums[e * kWarp] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTogether * kEach; ++i) x[i % kEach] += parts[i / kEach][i % kEach];
  }
#pragma unroll
  for (const float value : x) squares = fmaf(value, value, squares);
  const float scale = norm.weight ? rsqrtf(reduce_lanes(squares, Sum{}) / D + norm.epsilon) : 1;
#pragma unroll
  for (int e = 0; e < kEach; ++e) heads[warp][lane + e * kWarp] = x[e] = x[e] * scale * weight[e];
  __syncwarp();
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const float turned = fmaf(x[e], cosine[e], heads[warp][partner[e]] * sine[e]);
    if (kv < 0) query[e * kWarp] = turned;
    if (cached) entry[e * kWarp] = finite_half(turned);
  }
}

}  // namespace

void rotate_and_store(Stream& stream, const Partials& qkv, const QkvProjection& projection,
                      const Attention& attention, const ForwardBatch& batch, Queries q) {
  const int q_heads = projection.q.weight ? attention.heads * (q.gates ? 2 : 1) : 0;
  const int kv_heads = projection.k.weight ? attention.kv_heads : 0;
  const dim3 grid(ceil_div(q_heads + 2 * kv_heads, kWarps), batch.row_count);
  with_head_size(attention.head_size, [&](auto size) {
    stream.launch(rotate_kernel<size.value>, {grid, kThreads},
                  {qkv, projection, q_heads, kv_heads, attention, batch.rows, q});
  });
}

}  // namespace draftline::cuda
