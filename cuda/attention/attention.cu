// Paged attention in two launches: one of the FlashAttention kernels, then the merge of the splits.
// query_tile.cuh explains the splits.
#include <bit>

#include "cuda/attention/attention.h"
#include "cuda/attention/mma_attention.cuh"
#include "cuda/attention/wgmma_attention.cuh"
#include "cuda/attention/wide_attention.cuh"
#include "cuda/common/head_size.h"
#include "cuda/common/row_scale.cuh"

namespace draftline::cuda {
namespace {

constexpr int kSplits = kAttentionSplits;
constexpr int kMergeWarps = 4;

// Where a merging warp has a head's columns: see OnlineSoftmax::column_of.
struct MergedLayout {
  __device__ static int in_lane(int stride) { return stride == 1 ? 1 : stride == 8 ? 2 : 0; }
  __device__ static int across(int stride) {
    return stride == 16 ? 1 : stride < 16 ? stride : stride / 4;
  }
};

// A warp merges the splits that one row can see, for one part of one head, 4 columns to a lane.
template <int Size, KvType Type, int D = kPadded<Size>>
__global__ void __launch_bounds__(kMergeWarps* kWarp, 8) merge_kernel(AttentionArguments a) {
  using T = Tiling<D>;
  griddepcontrol_launch_dependents();
  const int lane = threadIdx.x % kWarp, part = blockIdx.x * kMergeWarps + threadIdx.x / kWarp;
  const int head = part / T::kParts;
  const SequenceSlice slice = a.batch.slices[blockIdx.z];
  const int position = slice.position + blockIdx.y, row = slice.first_row + blockIdx.y;
  const int first_page = a.attention.first_key(position) / kPageSize;
  const int count =
      min(a.attention.last_key(position, slice) / kPageSize - first_page + 1, kSplits);
  const uint32_t unwrapped = ((1U << count) - 1) << first_page % kSplits;
  const uint32_t seen = computed_now(unwrapped | unwrapped >> kSplits);  // a bit for each split

  const size_t index = static_cast<size_t>(row) * a.attention.heads + head;
  const int stored = part % T::kParts * T::kPartSize + 4 * lane % T::kPartSize;
  const int column = OnlineSoftmax<D>::column_of(stored);
  const volatile float* own_lse = computed_now(a.lses + index * kSplits + lane % kSplits);
  const half* first_partial = computed_now(a.partials + index * kSplits * D + stored);
  const float* first_gate = computed_now(a.q.gates + index * Size + column);
  uint16_t* const out[2] = {computed_now(a.out.at(row, head * Size + column)),
                            computed_now(a.out.at(row, head * Size + column + 8))};
  const bool gated = a.q.gates && column < Size;
  const bool idle = head >= a.attention.heads || blockIdx.y >= slice.rows;
  const float sink = a.q.sinks && !idle ? a.q.sinks[head] * kLog2E : -INFINITY;
  griddepcontrol_wait();
  if (idle) return;

  // Volatile loads keep their order, so all are in flight before the first use of `lse`.
  uint2 partials[kSplits];
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    const uint64_t four =
        seen >> i & 1 ? *reinterpret_cast<const volatile uint64_t*>(first_partial + i * D) : 0;
    partials[i] = {static_cast<uint32_t>(four), static_cast<uint32_t>(four >> 32)};
  }
  float2 gates[2] = {};
#pragma unroll
  for (int i = 0; gated && i < 2; ++i) {
    gates[i] = *reinterpret_cast<const float2*>(first_gate + 8 * i);
  }
  const float lse = seen >> lane % kSplits & 1 ? *own_lse : -INFINITY;
  const float largest = fmaxf(warp_reduce<kSplits>(lse, Max{}), sink);
  const float weight = ex2_approx(lse - largest);
  const float total = warp_reduce<kSplits>(weight, Sum{}) + ex2_approx(sink - largest);
  float4 sum = merge_splits(partials, __fdividef(weight, total));
  if constexpr (Type == KvType::Q8) {
    float rotated[] = {sum.x, sum.y, sum.z, sum.w};
    hadamard<Size, MergedLayout>(rotated);
    sum = {rotated[0], rotated[1], rotated[2], rotated[3]};
  }
  if (4 * lane >= D || column >= Size) return;
  if (gated) {
    const auto gate = [](float value, float by) { return value * sigmoid_approx(by); };
    sum = {gate(sum.x, gates[0].x), gate(sum.y, gates[0].y), gate(sum.z, gates[1].x),
           gate(sum.w, gates[1].y)};
  }
  *reinterpret_cast<uint32_t*>(out[0]) = pack_fp16(sum.x, sum.y);
  *reinterpret_cast<uint32_t*>(out[1]) = pack_fp16(sum.z, sum.w);
  if (part + lane == 0) a.out.bounds[row] = kUnscaled;  // a mean of fp16 values fits in fp16
}

constexpr int kMaxGridDepth = 65535;

int query_tiles(const AttentionArguments& a, int tile_queries) {
  return ceil_div(a.batch.longest_slice * a.attention.heads / a.attention.kv_heads, tile_queries);
}

// Shares the splits between as few blocks as it takes to have `wanted_blocks` in all. A block with
// several splits keeps its pipeline full from one to the next.
dim3 plan_grid(AttentionArguments& a, int tile_queries, int wanted_blocks) {
  a.tiles = query_tiles(a, tile_queries);
  dim3 grid(1, a.attention.kv_heads, a.batch.slice_count * a.tiles);
  while (grid.x < kSplits && grid.x * grid.y * grid.z < wanted_blocks) grid.x *= 2;
  return grid;
}

template <int Size, KvType Type>
void launch_attention(Stream& stream, AttentionArguments a) {
  using T = Tiling<kPadded<Size>>;
  const int sms = stream.device().multiProcessorCount;
  // Launches a wgmma kernel if the queries fill one of its tiles, and make enough blocks.
  const auto launches = [&]<typename Kernel>(Kernel, auto kernel, int least_blocks) {
    static_assert(Kernel::kQueries >= T::kQueries);  // attend() limits the grid by the latter
    const int queries = a.batch.longest_slice * a.attention.heads / a.attention.kv_heads;
    const dim3 grid = plan_grid(a, Kernel::kQueries, sms * 9 / 10);
    if (!stream.has_wgmma() || queries < Kernel::kQueries ||
        grid.x * grid.y * grid.z < least_blocks)
      return false;
    stream.launch(kernel, {grid, Kernel::kThreads, Kernel::kSharedBytes}, a);
    return true;
  };
  if constexpr (Type == KvType::F16 && (Size == 64 || Size == 128)) {
    if (launches(WgmmaAttention<Size>{}, wgmma_attention_kernel<Size>, 1)) return;
  } else if constexpr (Type == KvType::F16 && Size >= 256) {
    if (launches(WideAttention<Size>{}, wide_attention_kernel<Size>, sms / 3)) return;
  }
  // Sequences differ in length, so it takes several blocks per SM to even out the work.
  const dim3 grid = plan_grid(a, T::kQueries, 4 * sms);
  const bool one_per_sm = grid.x * grid.y * grid.z <= sms;
  stream.launch(mma_attention_kernel<Size, Type>,
                {grid, T::kThreads, Stages<Size, Type>::kSharedBytes, one_per_sm}, a);
}

}  // namespace

size_t attention_workspace_bytes(const Attention& attention, int rows) {
  const size_t padded = std::bit_ceil<size_t>(attention.head_size);
  return (padded * sizeof(half) + sizeof(float)) * rows * attention.heads * kSplits;
}

void attend(Stream& stream, Queries q, const Attention& attention, float scale,
            const ForwardBatch& batch, Activations& out) {
  auto* lses = reinterpret_cast<float*>(
      stream.workspace(attention_workspace_bytes(attention, batch.row_count)));
  auto* partials = reinterpret_cast<half*>(lses + batch.row_count * attention.heads * kSplits);
  const AttentionArguments a{q, attention, scale * kLog2E, batch, 0, partials, lses, view_of(out)};
  dispatch_cache(attention, [&](auto size, auto type) {
    // Every slice gets the longest one's tiles, so many beside a long one exceed a grid's depth.
    using T = Tiling<kPadded<size.value>>;
    const int most = kMaxGridDepth / query_tiles(a, T::kQueries);
    for (int first = 0; first < batch.slice_count; first += most) {
      AttentionArguments some = a;
      some.batch.slices += first;
      some.batch.slice_count = std::min(most, batch.slice_count - first);
      launch_attention<size.value, type.value>(stream, some);
    }
    const int merges = ceil_div(attention.heads * T::kParts, kMergeWarps);
    stream.launch(merge_kernel<size.value, type.value>,
                  {dim3(merges, batch.longest_slice, batch.slice_count), kMergeWarps * kWarp}, a);
  });
}

}  // namespace draftline::cuda
