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

// Called by a block, each of whose warps finishes one head of the row. A warp's lanes hold elements
// lane, lane + 32, ... The KV heads have the first indices, with a head's key and value side by
// side, and the queries the rest. `rotations` is ready after a barrier.
template <int D, KvType Type>
__device__ __forceinline__ void finish_heads(const RopeArguments& a, int first_index,
                                             const Row& where, std::byte* page,
                                             const float2* rotations) {
  constexpr int kEach = ceil_div(D, kWarp);
  __shared__ float heads[kWarps][kEach * kWarp];
  __shared__ bool overflows[kWarps];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const auto within = [&](int e) { return D % kWarp == 0 || lane + e * kWarp < D; };
  const int row = blockIdx.y, index = first_index + warp;
  const int q_head = index - 2 * a.kv_heads, kv_head = index / 2;
  const bool is_query = q_head >= 0, is_value = !is_query && index % 2;
  const bool is_gate = is_query && a.q.gates && q_head % 2;
  const int source =
      is_query ? q_head
               : a.q_heads + kv_head + (is_value && a.projection.v.weight ? a.kv_heads : 0);
  const Rope& rope = a.projection.rope;
  RmsNorm norm = is_value ? a.projection.v_norm : a.projection.k_norm;
  if (is_query) norm = is_gate ? RmsNorm{} : a.projection.q_norm;

  // Everything that does not depend on the matmul comes before the PDL wait.
  float weight[kEach];
#pragma unroll
  for (int e = 0; e < kEach; ++e)
    weight[e] = norm.weight && within(e) ? norm.weight[lane + e * kWarp] : 1;
  const bool tempered = a.projection.temperature.beta != 0 && is_query && !is_gate;
  const float temperature = tempered ? a.projection.temperature.factor(where.position) : 1;
  const bool idle = q_head >= a.q_heads;
  const int own = row * a.attention.heads + (a.q.gates ? q_head / 2 : q_head);
  float* query = (is_gate ? a.q.gates : a.q.values) + static_cast<size_t>(own) * D;
  constexpr CachePage kLayout{D, Type};
  const int slot = where.position % kPageSize;
  std::byte* entry = page ? page + kLayout.entry(kv_head, is_value, slot) : nullptr;
  void* const out = computed_now(idle ? nullptr : is_query ? static_cast<void*>(query) : entry);
  const float* sums = computed_now(a.qkv.at(0, row, source * D + lane));
  const int stride = computed_now(a.qkv.rows * a.qkv.columns);
  const int splits = computed_now(idle ? 0 : a.qkv.splits);
  const int pairs = is_value || is_gate ? 0 : rope.pairs;
  __syncthreads();
  float cosine[kEach], sine[kEach];
  int partner[kEach];
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int i = lane + e * kWarp, distance = i >= 2 * pairs ? 0 : rope.interleaved ? 1 : pairs;
    const bool second = rope.interleaved ? i % 2 : i >= pairs;
    const float2 rotation =
        distance > 0 ? rotations[rope.interleaved ? i / 2 : i - second * pairs] : float2{1, 0};
    cosine[e] = rotation.x, sine[e] = second ? rotation.y : -rotation.y;
    partner[e] = computed_now(second ? i - distance : i + distance);
  }
  griddepcontrol_wait();

  // The loads of a few splits are in flight together.
  constexpr int kTogether = D <= 256 ? 4 : 2;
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
  if (!out) return;
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    if (!within(e)) break;
    const int i = lane + e * kWarp;
    const float value = !overflow ? x[e] : is_value ? 0 : NAN;
    if (is_query) {
      static_cast<float*>(out)[i] = value;
    } else if constexpr (Type == KvType::Q8) {
      static_cast<int8_t*>(out)[i] = overflow ? 0 : __float2int_rn(value / step);
    } else {
      static_cast<half*>(out)[i] = __float2half_rn(value);
    }
  }
  if (Type == KvType::Q8 && !is_query && lane == 0) {
    *reinterpret_cast<uint16_t*>(page + kLayout.scale(kv_head, is_value, slot)) =
        bits_of(!overflow  ? step
                : is_value ? 0
                           : NAN) >>
        16;
  }
}

// The grid is [group of heads][row].
template <int D, KvType Type>
__global__ void __launch_bounds__(kThreads, D <= 128   ? 8
                                            : D == 256 ? 5
                                                       : 3)
    rope_kernel(const __grid_constant__ RopeArguments a) {
  __shared__ float2 rotations[D / 2];  // the cosine and sine of each pair
  griddepcontrol_launch_dependents();
  const Rope& rope = a.projection.rope;
  const Row where = a.rows[blockIdx.y];
  std::byte* page = a.attention.page(where.pages, where.position);
  for (int pair = threadIdx.x; pair < rope.pairs; pair += kThreads) {
    float sine, cosine;
    sincosf(static_cast<float>(where.position) * rope.frequencies[pair], &sine, &cosine);
    rotations[pair] = {cosine * rope.attention_factor, sine * rope.attention_factor};
  }
#pragma unroll 1
  for (int first = blockIdx.x * kWarps; first < a.q_heads + 2 * a.kv_heads;
       first += gridDim.x * kWarps) {
    finish_heads<D, Type>(a, first, where, page, rotations);
  }
}

}  // namespace

void rope_and_cache(Stream& stream, const SplitKSums& qkv, const QkvProjection& projection,
                    const Attention& attention, const ForwardBatch& batch, Queries q) {
  const int q_heads = projection.q.weight ? attention.heads * (q.gates ? 2 : 1) : 0;
  const int kv_heads = projection.k.weight ? attention.kv_heads : 0;
  constexpr int kBlocksPerSm = 16;
  // With many rows, a block takes several groups of heads, which share its cosines and sines.
  const int blocks =
      std::max(1, kBlocksPerSm * stream.device().multiProcessorCount / batch.row_count);
  const dim3 grid(std::min(ceil_div(q_heads + 2 * kv_heads, kWarps), blocks), batch.row_count);
  dispatch_cache(attention, [&](auto size, auto type) {
    stream.launch(rope_kernel<size.value, type.value>, {grid, kThreads},
                  {qkv, projection, q_heads, kv_heads, attention, batch.rows, q});
  });
}

}  // namespace draftline::cuda
