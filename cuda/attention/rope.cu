// Turns the QKV matmul's sums into queries and KV cache entries: QK-norm, RoPE and the store.
#include "cuda/attention/attention.h"
#include "cuda/attention/hadamard.cuh"
#include "cuda/common/head_size.h"
#include "cuda/norm/row.cuh"

namespace draftline::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

struct RopeArguments {
  SplitKSums qkv;
  QkvProjection projection;
  int q_heads;  // that were projected, counting each gate as one
  int kv_heads;
  Attention attention;
  const Row* rows;
  Queries q;
};

struct LaneLayout {
  __device__ static int in_lane(int stride) { return stride / kWarp; }
  __device__ static int across(int stride) { return stride; }
};

// Called by a warp. Rotates a head for a q8 cache, and returns the scale of its codes. That is
// rounded up, so that no code is over 127, to a number that both bf16 and fp16 hold.
template <int D, int Each>
__device__ __forceinline__ float rotate_for_q8(float (&x)[Each]) {
  hadamard<D, LaneLayout>(x);
  float largest = 0;
#pragma unroll
  for (const float value : x) largest = fmaxf(largest, fabsf(value));
  const float step = fmaxf(ceilf(warp_reduce(largest, Max{}) / 127 * 0x1p24F), 1) * 0x1p-24F;
  return float_of((bits_of(step) + 0xffff) & 0xffff0000);
}

// A warp finishes one head of one row, and its lanes hold elements lane, lane + 32, ... The first
// warps take the KV heads, with a head's key and value side by side. The rest take the queries.
template <int D, KvType Type>
__global__ void __launch_bounds__(kThreads) rope_kernel(RopeArguments a) {
  constexpr int kEach = ceil_div(D, kWarp);
  __shared__ float heads[kWarps][kEach * kWarp];
  __shared__ bool overflows[kWarps];
  griddepcontrol_launch_dependents();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const auto within = [&](int e) { return D % kWarp == 0 || lane + e * kWarp < D; };
  const int row = blockIdx.y, index = blockIdx.x * kWarps + warp;
  const int q_head = index - 2 * a.kv_heads, kv_head = index / 2;
  const bool is_query = q_head >= 0, is_value = !is_query && index % 2;
  const bool is_gate = is_query && a.q.gates && q_head % 2;
  const int source =
      is_query ? q_head
               : a.q_heads + kv_head + (is_value && a.projection.v.weight ? a.kv_heads : 0);
  const Rope& rope = a.projection.rope;
  RmsNorm norm = is_value ? a.projection.v_norm : a.projection.k_norm;
  if (is_query) norm = is_gate ? RmsNorm{} : a.projection.q_norm;
  const Row where = a.rows[row];
  std::byte* page = a.attention.page(where.pages, where.position);

  // Everything that does not depend on the matmul comes before the PDL wait.
  float weight[kEach], cosine[kEach], sine[kEach];
  int partner[kEach];
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int i = lane + e * kWarp, pairs = rope.pairs;
    weight[e] = norm.weight && within(e) ? norm.weight[i] : 1;
    cosine[e] = 1, sine[e] = 0, partner[e] = i;
    if (is_value || is_gate || i >= 2 * pairs) continue;
    const bool second = rope.interleaved ? i % 2 : i >= pairs;
    const int pair = rope.interleaved ? i / 2 : i - second * pairs;
    partner[e] = i + (second ? -1 : 1) * (rope.interleaved ? 1 : pairs);
    sincosf(static_cast<float>(where.position) * rope.frequencies[pair], &sine[e], &cosine[e]);
    cosine[e] *= rope.attention_factor;
    sine[e] *= second ? rope.attention_factor : -rope.attention_factor;
  }
  const float temperature =
      is_query && !is_gate ? a.projection.temperature.factor(where.position) : 1;
  const float* sums = a.qkv.at(0, row, source * D + lane);
  const int stride = a.qkv.rows * a.qkv.columns;
  const bool idle = q_head >= a.q_heads;
  const int splits = idle ? 0 : a.qkv.splits;
  const size_t own = static_cast<size_t>(row) * a.attention.heads + q_head / (a.q.gates ? 2 : 1);
  float* query = (is_gate ? a.q.gates : a.q.values) + own * D + lane;
  constexpr CachePage kLayout{D, Type};
  const int slot = where.position % kPageSize;
  std::byte* entry = page + kLayout.entry(kv_head, is_value, slot);
  griddepcontrol_wait();

  // The loads of a few splits are in flight together.
  constexpr int kTogether = D <= 128 ? 4 : 2;
  float x[kEach] = {}, squares = 0;
#pragma unroll 1
  for (int first = 0; first < splits; first += kTogether) {
    float parts[kTogether][kEach];
#pragma unroll
    for (int i = 0; i < kTogether; ++i, sums += stride) {
#pragma unroll
      for (int e = 0; e < kEach; ++e)
        parts[i][e] = first + i < splits && within(e) ? sums[e * kWarp] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTogether * kEach; ++i) x[i % kEach] += parts[i / kEach][i % kEach];
  }
#pragma unroll
  for (const float value : x) squares = fmaf(value, value, squares);
  const float scale = norm.weight ? inverse_rms(warp_reduce(squares, Sum{}), D, norm.epsilon) : 1;
#pragma unroll
  for (int e = 0; e < kEach; ++e) heads[warp][lane + e * kWarp] = x[e] = x[e] * scale * weight[e];
  __syncwarp();
  bool overflow = false;
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    x[e] = fmaf(x[e], cosine[e], heads[warp][partner[e]] * sine[e]) * temperature;
    overflow |= !(fabsf(x[e]) < (is_gate ? INFINITY : kFp16Overflow));
  }
  float step = 0;
  if (Type == KvType::Q8 && !is_query) {
    step = rotate_for_q8<D>(x);
    overflow |= !(127 * step < kFp16Overflow);
  }

  // What fp16 cannot hold becomes a NaN query, or a NaN key with a zero value. Attention replaces a
  // masked key's score, but multiplies its value by zero. So this reaches exactly the rows that see
  // the position, and a rejected draft cannot spoil the rows before it.
  overflow = __any_sync(kAllLanes, overflow);
  if (lane == 0) overflows[warp] = overflow;
  __syncthreads();
  if (!is_query) overflow |= overflows[warp ^ 1];
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    if (!within(e)) break;
    const float value = !overflow ? x[e] : is_value ? 0 : NAN;
    if (is_query && !idle) query[e * kWarp] = value;
    if (is_query || !page) continue;
    if constexpr (Type == KvType::Q8) {
      reinterpret_cast<int8_t*>(entry)[lane + e * kWarp] =
          overflow ? 0 : __float2int_rn(value / step);
    } else {
      reinterpret_cast<half*>(entry)[lane + e * kWarp] = __float2half_rn(value);
    }
  }
  if (Type == KvType::Q8 && !is_query && page && lane == 0) {
    *reinterpret_cast<uint16_t*>(page + kLayout.scale(kv_head, is_value, slot)) =
        bits_of(!overflow  ? step
                : is_value ? 0
                           : NAN) >>
        16;
  }
}

}  // namespace

void rope_and_cache(Stream& stream, const SplitKSums& qkv, const QkvProjection& projection,
                    const Attention& attention, const ForwardBatch& batch, Queries q) {
  const int q_heads = projection.q.weight ? attention.heads * (q.gates ? 2 : 1) : 0;
  const int kv_heads = projection.k.weight ? attention.kv_heads : 0;
  const dim3 grid(ceil_div(q_heads + 2 * kv_heads, kWarps), batch.row_count);
  dispatch_cache(attention, [&](auto size, auto type) {
    stream.launch(rope_kernel<size.value, type.value>, {grid, kThreads},
                  {qkv, projection, q_heads, kv_heads, attention, batch.rows, q});
  });
}

}  // namespace draftline::cuda
