// Attention on tensor cores.
//
// Page p of a sequence belongs to split p % 16. A block takes one split of one KV head, reads each
// of its pages once for a tile of queries (all heads of the group, several rows) and keeps a
// running softmax; a second kernel merges a row's splits. The work is even at any length, the grid
// never changes, and the order of every sum follows from absolute positions alone. A page that a
// row cannot see, but its neighbour can, multiplies its sums by exactly 1 and adds exactly 0.
#include "cuda/attention/online_softmax.cuh"
#include "cuda/common/head_size.cuh"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kSplits = 16;
constexpr int kStages = 3;
constexpr int kMergeWarps = 4;

struct AttendArguments {
  Queries q;
  Attention attention;
  float scale;  // times log2(e)
  ForwardBatch batch;
  int tiles;        // of queries, per segment
  half* means;      // [row][head][split][D], as RunningSoftmax::store leaves them
  float* log_sums;  // [row][head][split]: log2 of the split's share, unnormalized
  RowsView out;
};

// Left to itself, the compiler saves registers for more blocks than shared memory has room for.
template <int D>
__global__ void __launch_bounds__(Tiling<D>::kThreads, 1) attend_kernel(AttendArguments a) {
  using T = Tiling<D>;
  constexpr int kRowChunks = D / 8, kValues = kPageSize * kRowChunks;
  extern __shared__ uint4 shared[];
  release_next();
  const Attention& attention = a.attention;
  const int lane = threadIdx.x % kWarp, split = blockIdx.x, kv_head = blockIdx.y;
  const SequenceSlice slice = a.batch.slices[blockIdx.z / a.tiles];
  const int group = attention.heads / attention.kv_heads;

  // Query i of a segment is head i % group of its row i / group.
  const int begin = blockIdx.z % a.tiles * T::kQueries;
  const int end = min(begin + T::kQueries, slice.rows * group);
  const int first_key = attention.first_key(slice.position + begin / group);
  const int last_key = attention.last_key(slice.position + (end - 1) / group, slice);
  const int first_page =
      first_key / kPageSize + (split - first_key / kPageSize % kSplits + kSplits) % kSplits;
  const int pages = begin < end ? (last_key / kPageSize + kSplits - first_page) / kSplits : 0;
  const int stages = pages * T::kSlices;
  const auto position_of = [&](int index) {
    return (first_page + index / T::kSlices * kSplits) * kPageSize + index % T::kSlices * T::kKeys;
  };
  // Nothing is done with a page's address until it is needed, a stage later, or the warp would
  // stall.
  const auto find_page = [&](int index) -> const std::byte* {
    return index < stages ? attention.page(slice.pages, position_of(index)) : nullptr;
  };
  const auto keys_in = [&](const std::byte* page, int index) {
    const size_t offset = cache_offset(D, kv_head, false, index % T::kSlices * T::kKeys);
    return reinterpret_cast<const uint4*>(page + offset * sizeof(half));
  };
  // From a stage's first key to one of its chunks, in a page.
  const auto paged = [](int chunk) {
    return chunk / (T::kKeys * kRowChunks) * kValues + chunk % (T::kKeys * kRowChunks);
  };

  if (pages == 0) return;  // some other block has a page, and awaits the previous kernel

  // The cache may still be being written, but asking L2 for it is always safe.
  const std::byte* upcoming[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    upcoming[i] = find_page(i);
    for (int chunk = 4 * threadIdx.x; upcoming[i] && chunk < T::kStageBytes / 16;
         chunk += 4 * T::kThreads) {
      prefetch_l2(keys_in(upcoming[i], i) + paged(chunk));
    }
  }

  const int first_column = threadIdx.x / kWarp % T::kSlices * T::kSlice;
  const int warp_begin = begin + threadIdx.x / kWarp / T::kSlices * 16;
  RunningSoftmax<D> softmax;
  softmax.first_chunk = first_column / 8;
  int slot[2];  // row * heads + head
  const float* queries[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int query = min(warp_begin + lane / 4 + 8 * h, end - 1), row = query / group;
    slot[h] = (slice.first_row + row) * attention.heads + kv_head * group + query % group;
    queries[h] = a.q.values + static_cast<size_t>(slot[h]) * D + first_column + lane % 4 * 2;
    softmax.first_key[h] = attention.first_key(slice.position + row);
    softmax.last_key[h] = attention.last_key(slice.position + row, slice);
  }
  await_previous();

  // These travel while the keys are being asked for.
  const bool active = warp_begin < end;
  float2 q[2][T::kSlice / 8];
#pragma unroll
  for (int i = 0; i < T::kSlice / 4; ++i) {
    q[i % 2][i / 2] =
        active ? *reinterpret_cast<const float2*>(queries[i % 2] + i / 2 * 8) : float2{};
  }

  const uint32_t ring = held_shared_address(shared);
  const auto request = [&](int index, const std::byte* page) {
    if (page) {
      const uint4* keys = keys_in(page, index);
#pragma unroll
      for (int i = 0; i < T::kStageBytes / 16 / T::kThreads; ++i) {
        const int chunk = threadIdx.x % T::kThreads + i * T::kThreads, row = chunk / kRowChunks;
        const int key = position_of(index) + row % T::kKeys;
        copy_async_or_zero(
            ring + index % kStages * T::kStageBytes + staged<D>(row, chunk % kRowChunks),
            keys + paged(chunk), key >= first_key && key <= last_key);
      }
    }
    commit_copies();
  };
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) request(i, upcoming[i]);

#pragma unroll
  for (int k = 0; k < T::kSlice / 16; ++k) {
    const auto pair = [&](int h, int i) { return saturated_pair(q[h][i].x, q[h][i].y); };
    softmax.q[k] = {pair(0, 2 * k), pair(1, 2 * k), pair(0, 2 * k + 1), pair(1, 2 * k + 1)};
  }

  const std::byte* next = upcoming[kStages - 1];
  for (int index = 0; index < stages; ++index) {
    await_copies<kStages - 2>();
    __syncthreads();
    request(index + kStages - 1, next);
    next = find_page(index + kStages);
    const int stage = index % kStages * T::kStageBytes;
    typename RunningSoftmax<D>::Scores scores = {};
    if (T::kSlices == 1 && !active) continue;
    if (active) softmax.score(ring + stage, scores);
    if constexpr (T::kSlices > 1) softmax.join(shared + stage / 16, scores);
    if (active) softmax.add(ring + stage, scores, position_of(index), a.scale);
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const size_t part = static_cast<size_t>(slot[h]) * kSplits + split;
    softmax.store(h, warp_begin + lane / 4 + 8 * h < end, a.log_sums + part, a.means + part * D);
  }
}

// A warp merges the splits that one slice of one head of one row can see, four columns to a lane.
template <int D>
__global__ void __launch_bounds__(kMergeWarps* kWarp) merge_kernel(AttendArguments a) {
  using T = Tiling<D>;
  release_next();
  const int lane = threadIdx.x % kWarp, k_tile = blockIdx.x * kMergeWarps + threadIdx.x / kWarp;
  const int head = k_tile / T::kSlices;
  const SequenceSlice slice = a.batch.slices[blockIdx.z];
  const int position = slice.position + blockIdx.y, row = slice.first_row + blockIdx.y;
  const int first_page = a.attention.first_key(position) / kPageSize;
  const int count =
      min(a.attention.last_key(position, slice) / kPageSize - first_page + 1, kSplits);
  const uint32_t laps = ((1U << count) - 1) << first_page % kSplits;
  const uint32_t seen = (laps | laps >> kSplits) & ((1U << kSplits) - 1);  // a bit per split

  const size_t slot = static_cast<size_t>(row) * a.attention.heads + head;
  const int column = k_tile % T::kSlices * T::kSlice + 4 * lane % T::kSlice;
  const int unshuffled = column / 32 * 32 + lane % 2 * 16 + lane % 8 / 2 * 2;
  const float* log_sums = a.log_sums + slot * kSplits + lane % kSplits;
  const half* first_mean = a.means + slot * kSplits * D + column;
  const float* first_gate = a.q.gates + slot * D + unshuffled;
  uint16_t* const out[2] = {a.out.at(row, head * D + unshuffled),
                            a.out.at(row, head * D + unshuffled + 8)};
  const bool gated = a.q.gates != nullptr;
  const bool idle = head >= a.attention.heads || blockIdx.y >= slice.rows;
  await_previous();
  if (idle) return;

  uint2 means[kSplits];
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    means[i] = seen >> i & 1 ? *reinterpret_cast<const uint2*>(first_mean + i * D) : uint2{};
  }
  float2 gates[2] = {};
#pragma unroll
  for (int i = 0; gated && i < 2; ++i)
    gates[i] = *reinterpret_cast<const float2*>(first_gate + 8 * i);
  const float log_sum = seen >> lane % kSplits & 1 ? *log_sums : -INFINITY;
  float share = fast_exp2(log_sum - reduce_lanes<kSplits>(log_sum, Max{}));
  share = __fdividef(share, reduce_lanes<kSplits>(share, Sum{}));
  float4 sum{};
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    const float weight = __shfl_sync(kAllLanes, share, i);
    const float2 low = __half22float2(as_pair(means[i].x)),
                 high = __half22float2(as_pair(means[i].y));
    sum = {fmaf(weight, low.x, sum.x), fmaf(weight, low.y, sum.y), fmaf(weight, high.x, sum.z),
           fmaf(weight, high.y, sum.w)};
  }
  if (4 * lane >= D) return;
  if (gated) {
    const auto gate = [](float value, float by) { return __fdividef(value, 1 + __expf(-by)); };
    sum = {gate(sum.x, gates[0].x), gate(sum.y, gates[0].y), gate(sum.z, gates[1].x),
           gate(sum.w, gates[1].y)};
  }
  *reinterpret_cast<uint32_t*>(out[0]) = saturated_pair(sum.x, sum.y);
  *reinterpret_cast<uint32_t*>(out[1]) = saturated_pair(sum.z, sum.w);
}

}  // namespace

void attend(Stream& stream, Queries q, const Attention& attention, float scale,
            const ForwardBatch& batch, Activations& out) {
  const size_t parts = static_cast<size_t>(batch.row_count) * attention.heads * kSplits;
  const size_t mean_bytes = parts * attention.head_size * sizeof(half);
  std::byte* scratch = stream.scratch(mean_bytes + parts * sizeof(float));
  with_head_size(attention.head_size, [&](auto size) {
    using T = Tiling<size.value>;
    const int tiles =
        ceil_div(batch.longest_slice * attention.heads / attention.kv_heads, T::kQueries);
    const AttendArguments arguments{q,
                                    attention,
                                    scale * 1.44269504F,
                                    batch,
                                    tiles,
                                    reinterpret_cast<half*>(scratch),
                                    reinterpret_cast<float*>(scratch + mean_bytes),
                                    view_of(out)};
    const dim3 grid(kSplits, attention.kv_heads, batch.slice_count * tiles);
    const bool spread = grid.x * grid.y * grid.z <= stream.device().multiProcessorCount;
    stream.launch(attend_kernel<size.value>, {grid, T::kThreads, kStages * T::kStageBytes, spread},
                  arguments);
    const int merges = ceil_div(attention.heads * T::kSlices, kMergeWarps);
    stream.launch(merge_kernel<size.value>,
                  {dim3(merges, batch.longest_slice, batch.slice_count), kMergeWarps * kWarp},
                  arguments);
  });
}

}  // namespace draftline::cuda
