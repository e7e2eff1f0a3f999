// Attention on tensor cores.
//
// Page p of a sequence belongs to split p % 16. A block takes one split of one KV head, reads each
// of its pages once for a tile of queries (all heads of the group, several rows) and keeps a
// running softmax; a second kernel merges a row's splits. The work is even at any length, the grid
// never changes, and the order of every sum follows from absolute positions alone. A page that a
// row cannot see, but its neighbour can, multiplies its sums by exactly 1 and adds exactly 0.
#include "cuda/heads.cuh"
#include "cuda/kernels.h"
#include "cuda/ptx.cuh"

namespace draftline::cuda {
namespace {

constexpr int kSplits = 16;
constexpr int kStages = 3;
constexpr int kMergeWarps = 4;

// A warp has registers for 16 queries by 128 dimensions. A wider head is cut into slices, a warp to
// each, and its pages into stages of fewer keys.
template <int D>
struct Tiling {
  static constexpr int kSlice = D < 128 ? D : 128;
  static constexpr int kSlices = D / kSlice;
  static constexpr int kKeys = kPageSize / kSlices;  // in a stage
  static constexpr int kStageBytes = 2 * kKeys * D * sizeof(half);
  static constexpr int kWarps = kSlices <= 2 ? 4 : 8;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kQueries = 16 * kWarps / kSlices;  // of a block
};

struct AttendArguments {
  Queries q;
  Attention attention;
  float scale;  // times log2(e)
  Step step;
  int tiles;  // of queries, per segment
  // [row][head][split][D]: each split's own softmax-weighted values. For wide stores, each run of
  // 32 is in the order that lanes hold it: pair 4i + t of the head is pair 4t + i here.
  half* means;
  float* log_sums;  // [row][head][split]: log2 of the split's share, unnormalized
  RowsView out;
};

// Where the 16-byte chunk of a row (the keys, then as many values) lies in a stage. Chunks are
// permuted so that the eight rows of a matrix fall in different banks.
template <int D>
__device__ __forceinline__ uint32_t staged(int row, int chunk) {
  return row * D * 2 + 16 * (chunk ^ (D == 32 ? row / 2 % 4 : row % 8));
}

// A warp's 16 queries against one stage after another. A lane serves queries g and g + 8.
template <int D>
struct RunningSoftmax {
  static constexpr int kSlice = Tiling<D>::kSlice;
  static constexpr int kKeys = Tiling<D>::kKeys;
  using Scores = float[kKeys / 8][4];

  int first_chunk;  // of the warp's slice, in a row of the stage
  uint4 q[kSlice / 16];
  int first_key[2], last_key[2];
  float peak[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // this lane's share
  float sums[kSlice / 8][4] = {};

  __device__ __forceinline__ void score(uint32_t stage, Scores& scores) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kSlice / 32; ++k) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const uint4 keys =
            load_matrices(stage + staged<D>(8 * n + lane % 8, first_chunk + 4 * k + lane / 8));
        mma(scores[n], q[2 * k], keys.x, keys.y);
        mma(scores[n], q[2 * k + 1], keys.z, keys.w);
      }
    }
  }

  // Called by the whole block. Adds up the slices' scores, by way of the stage's spent keys.
  __device__ __forceinline__ static void join(void* stage, Scores& scores) {
    constexpr int kSlices = Tiling<D>::kSlices;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    auto* parts = static_cast<float4(*)[kKeys / 8][kWarp]>(stage);
    static_assert(Tiling<D>::kWarps * sizeof *parts <= Tiling<D>::kStageBytes / 2);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      parts[warp][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
      scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0;
    }
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float4 part = parts[warp / kSlices * kSlices + slice][n][lane];
        scores[n][0] += part.x, scores[n][1] += part.y;
        scores[n][2] += part.z, scores[n][3] += part.w;
      }
    }
  }

  __device__ __forceinline__ void add(uint32_t stage, Scores& scores, int first_position,
                                      float scale) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int h = 0; h < 2; ++h) weigh(h, scores, first_position + lane % 4 * 2, scale);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const auto pair = [&](int n, int i) {
        return as_word(__floats2half2_rn(scores[n][i], scores[n][i + 1]));
      };
      const uint4 weights = {pair(2 * k, 0), pair(2 * k, 2), pair(2 * k + 1, 0),
                             pair(2 * k + 1, 2)};
#pragma unroll
      for (int n = 0; n < kSlice / 8; n += 2) {
        const uint4 values = load_matrices_transposed(
            stage + staged<D>(kKeys + 16 * k + lane % 16, first_chunk + n + lane / 16));
        mma(sums[n], weights, values.x, values.y);
        mma(sums[n + 1], weights, values.z, values.w);
      }
    }
  }

  // Turns query h's scores into weights, and rescales its sums to the new peak.
  __device__ __forceinline__ void weigh(int h, Scores& scores, int position, float scale) {
    float highest = peak[h];
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
      float& score = scores[j / 2][2 * h + j % 2];
      const int key = position + j / 2 * 8 + j % 2;
      score = key >= first_key[h] && key <= last_key[h] ? score * scale : -INFINITY;
      highest = fmaxf(highest, score);
    }
    highest = reduce_lanes<4>(highest, Max{});
    const float base = highest == -INFINITY ? 0 : highest;
    const float fade = fast_exp2(peak[h] - base);
    peak[h] = highest;
    total[h] *= fade;
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
      float& score = scores[j / 2][2 * h + j % 2];
      score = fast_exp2(score - base);
      total[h] += score;
    }
#pragma unroll
    for (int n = 0; n < kSlice / 8; ++n) sums[n][2 * h] *= fade, sums[n][2 * h + 1] *= fade;
  }
};

template <int D>
__global__ void __launch_bounds__(Tiling<D>::kThreads) attend_kernel(AttendArguments a) {
  using T = Tiling<D>;
  constexpr int kRowChunks = D / 8, kValues = kPageSize * kRowChunks;
  extern __shared__ uint4 shared[];
  release_next();
  const Attention& attention = a.attention;
  const int lane = threadIdx.x % kWarp, split = blockIdx.x, kv_head = blockIdx.y;
  const Segment segment = a.step.segments[blockIdx.z / a.tiles];
  const int group = attention.heads / attention.kv_heads;

  // Query i of a segment is head i % group of its row i / group.
  const int begin = blockIdx.z % a.tiles * T::kQueries;
  const int end = min(begin + T::kQueries, segment.rows * group);
  const int first_key = attention.first_key(segment.position + begin / group);
  const int last_key = attention.last_key(segment.position + (end - 1) / group, segment);
  const int first_page =
      first_key / kPageSize + (split - first_key / kPageSize % kSplits + kSplits) % kSplits;
  const int pages = begin < end ? (last_key / kPageSize + kSplits - first_page) / kSplits : 0;
  const int stages = pages * T::kSlices;
  const auto position_of = [&](int index) {
    return (first_page + index / T::kSlices * kSplits) * kPageSize + index % T::kSlices * T::kKeys;
  };
  const auto find_keys = [&](int index) -> const uint4* {
    if (index >= stages) return nullptr;
    const auto* page =
        reinterpret_cast<const half*>(attention.page(segment.pages, position_of(index)));
    return reinterpret_cast<const uint4*>(
        page + cache_offset(D, kv_head, false, index % T::kSlices * T::kKeys));
  };
  // From a stage's first key to one of its chunks, in a page.
  const auto paged = [](int chunk) {
    return chunk / (T::kKeys * kRowChunks) * kValues + chunk % (T::kKeys * kRowChunks);
  };

  if (pages == 0) return;  // some other block has a page, and awaits the previous kernel

  // The cache may still be being written, but asking L2 for it is always safe.
  const uint4* upcoming[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    upcoming[i] = find_keys(i);
    for (int chunk = 4 * threadIdx.x; upcoming[i] && chunk < T::kStageBytes / 16;
         chunk += 4 * T::kThreads) {
      prefetch_l2(upcoming[i] + paged(chunk));
    }
  }
  await_previous();

  const uint32_t ring = shared_address(shared);
  const auto request = [&](int index, const uint4* keys) {
    if (keys) {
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

  const int first_column = threadIdx.x / kWarp % T::kSlices * T::kSlice;
  const int warp_begin = begin + threadIdx.x / kWarp / T::kSlices * 16;
  RunningSoftmax<D> softmax;
  softmax.first_chunk = first_column / 8;
  size_t slot[2];  // row * heads + head
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int query = min(warp_begin + lane / 4 + 8 * h, end - 1), row = query / group;
    slot[h] = static_cast<size_t>(segment.first_row + row) * attention.heads + kv_head * group +
              query % group;
    softmax.first_key[h] = attention.first_key(segment.position + row);
    softmax.last_key[h] = attention.last_key(segment.position + row, segment);
  }
  const bool active = warp_begin < end;
  if (active) {
#pragma unroll
    for (int k = 0; k < T::kSlice / 16; ++k) {
      const auto pair = [&](int h, int offset) {
        const auto v = *reinterpret_cast<const float2*>(a.q.values + slot[h] * D + first_column +
                                                        16 * k + lane % 4 * 2 + offset);
        return saturated_pair(v.x, v.y);
      };
      softmax.q[k] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
    }
  }

  const uint4* next = upcoming[kStages - 1];
  for (int index = 0; index < stages; ++index) {
    await_copies<kStages - 2>();
    __syncthreads();
    request(index + kStages - 1, next);
    next = find_keys(index + kStages);
    const int stage = index % kStages * T::kStageBytes;
    typename RunningSoftmax<D>::Scores scores = {};
    if (active) softmax.score(ring + stage, scores);
    if constexpr (T::kSlices > 1) softmax.join(shared + stage / 16, scores);
    if (active) softmax.add(ring + stage, scores, position_of(index), a.scale);
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = reduce_lanes<4>(softmax.total[h], Sum{});
    if (warp_begin + lane / 4 + 8 * h >= end || total == 0) continue;
    const size_t part = slot[h] * kSplits + split;
    if (lane % 4 == 0 && first_column == 0) a.log_sums[part] = softmax.peak[h] + __log2f(total);
    auto* means = reinterpret_cast<uint4*>(a.means + part * D + first_column) + lane % 4;
    const float inverse = 1 / total;
#pragma unroll
    for (int n = 0; n < T::kSlice / 8; n += 4) {
      const auto pair = [&](int i) {
        return saturated_pair(softmax.sums[n + i][2 * h] * inverse,
                              softmax.sums[n + i][2 * h + 1] * inverse);
      };
      means[n] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}

// A warp merges the splits that one slice of one head of one row can see, four columns to a lane.
template <int D>
__global__ void __launch_bounds__(kMergeWarps* kWarp) merge_kernel(AttendArguments a) {
  using T = Tiling<D>;
  release_next();
  const int lane = threadIdx.x % kWarp, slice = blockIdx.x * kMergeWarps + threadIdx.x / kWarp;
  const int head = slice / T::kSlices;
  const Segment segment = a.step.segments[blockIdx.z];
  const int position = segment.position + blockIdx.y, row = segment.first_row + blockIdx.y;
  const int first_page = a.attention.first_key(position) / kPageSize;
  const int count =
      min(a.attention.last_key(position, segment) / kPageSize - first_page + 1, kSplits);
  await_previous();
  if (head >= a.attention.heads || blockIdx.y >= segment.rows) return;

  const size_t first_part = (static_cast<size_t>(row) * a.attention.heads + head) * kSplits;
  const auto part = [&](int i) { return first_part + (first_page + i) % kSplits; };
  const int column = slice % T::kSlices * T::kSlice + 4 * lane % T::kSlice;
  const int first =
      head * D + column / 32 * 32 + lane % 2 * 16 + lane % 8 / 2 * 2;  // of the output
  float2 gates[2] = {};
#pragma unroll
  for (int i = 0; a.q.gates && i < 2; ++i) {
    gates[i] = *reinterpret_cast<const float2*>(
        a.q.gates + static_cast<size_t>(row) * a.attention.heads * D + first + 8 * i);
  }
  const float log_sum = lane < count ? a.log_sums[part(lane)] : -INFINITY;
  uint2 means[kSplits];
#pragma unroll
  for (int i = 0; i < kSplits; ++i) {
    means[i] =
        i < count ? *reinterpret_cast<const uint2*>(a.means + part(i) * D + column) : uint2{};
  }
  float share = fast_exp2(log_sum - reduce_lanes(log_sum, Max{}));
  share /= reduce_lanes(share, Sum{});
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
  if (a.q.gates) {
    const auto gated = [](float value, float gate) { return __fdividef(value, 1 + __expf(-gate)); };
    sum = {gated(sum.x, gates[0].x), gated(sum.y, gates[0].y), gated(sum.z, gates[1].x),
           gated(sum.w, gates[1].y)};
  }
  *reinterpret_cast<uint32_t*>(a.out.at(row, first)) = saturated_pair(sum.x, sum.y);
  *reinterpret_cast<uint32_t*>(a.out.at(row, first + 8)) = saturated_pair(sum.z, sum.w);
}

}  // namespace

void attend(Stream& stream, Queries q, const Attention& attention, float scale, const Step& step,
            Activations& out) {
  const size_t parts = static_cast<size_t>(step.row_count) * attention.heads * kSplits;
  const size_t mean_bytes = parts * attention.head_size * sizeof(half);
  std::byte* scratch = stream.scratch(mean_bytes + parts * sizeof(float));
  with_head_size(attention.head_size, [&](auto size) {
    using T = Tiling<size.value>;
    const int tiles =
        ceil_div(step.longest_segment * attention.heads / attention.kv_heads, T::kQueries);
    const AttendArguments arguments{q,
                                    attention,
                                    scale * 1.44269504F,
                                    step,
                                    tiles,
                                    reinterpret_cast<half*>(scratch),
                                    reinterpret_cast<float*>(scratch + mean_bytes),
                                    view_of(out)};
    const dim3 grid(kSplits, attention.kv_heads, step.segment_count * tiles);
    const bool spread = grid.x * grid.y * grid.z <= stream.device().multiProcessorCount;
    stream.launch(attend_kernel<size.value>, {grid, T::kThreads, kStages * T::kStageBytes, spread},
                  arguments);
    const int merges = ceil_div(attention.heads * T::kSlices, kMergeWarps);
    stream.launch(merge_kernel<size.value>,
                  {dim3(merges, step.longest_segment, step.segment_count), kMergeWarps * kWarp},
                  arguments);
  });
}

}  // namespace draftline::cuda
