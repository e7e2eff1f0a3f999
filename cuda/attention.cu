// RoPE, the cache, and attention on tensor cores.
//
// Page p of a sequence belongs to split p % 16. A block takes one split of one KV head, reads each
// of its pages once for a tile of queries (all heads of the group, several rows) and keeps a
// running softmax; a second kernel merges a row's splits. The work is even at any length, the grid
// never changes, and the order of every sum follows from absolute positions alone. A page that a
// row cannot see, but its neighbour can, multiplies its sums by exactly 1 and adds exactly 0.
#include "core/error.h"
#include "cuda/kernels.h"
#include "cuda/ptx.cuh"

namespace draftline::cuda {
namespace {

constexpr int kSplits = 16;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kQueryTile = 16 * kWarps;
constexpr int kStages = 3;

template <typename Visit>
void with_head_size(int size, Visit visit) {
  if (size == 32) return visit(std::integral_constant<int, 32>{});
  if (size == 64) return visit(std::integral_constant<int, 64>{});
  if (size == 128) return visit(std::integral_constant<int, 128>{});
  fail(Fault::Unsupported, "the head size is ", size, "; CUDA supports 32, 64 and 128");
}

struct RotateArguments {
  Partials qkv;
  int q_heads;  // 0 if only keys and values were projected
  Norm q_norm, k_norm;
  Rope rope;
  Attention attention;
  const Row* rows;
  float* q;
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
  const bool is_value = kv >= a.attention.kv_heads;
  const Norm norm = kv < 0 ? a.q_norm : is_value ? Norm{} : a.k_norm;
  const Row where = a.rows[row];
  auto* page = reinterpret_cast<half*>(a.attention.page(where.pages, where.position));

  float weight[kEach], cosine[kEach], sine[kEach];
  int partner[kEach];
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int i = lane + e * kWarp, pairs = a.rope.pairs;
    weight[e] = norm.weight ? norm.weight[i] : 1;
    cosine[e] = 1, sine[e] = 0, partner[e] = i;
    if (is_value || i >= 2 * pairs) continue;
    const bool second = a.rope.adjacent ? i % 2 : i >= pairs;
    const int pair = a.rope.adjacent ? i / 2 : i - second * pairs;
    partner[e] = i + (second ? -1 : 1) * (a.rope.adjacent ? 1 : pairs);
    sincosf(static_cast<float>(where.position) * a.rope.frequencies[pair], &sine[e], &cosine[e]);
    cosine[e] *= a.rope.gain;
    sine[e] *= second ? a.rope.gain : -a.rope.gain;
  }
  await_previous();
  if (kv >= 2 * a.attention.kv_heads) return;

  float x[kEach] = {}, squares = 0;
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
#pragma unroll
    for (int split = 0; split < Partials::kMaxSplits; ++split) {
      x[e] += split < a.qkv.splits ? *a.qkv.at(split, row, head * D + lane + e * kWarp) : 0;
    }
    squares = fmaf(x[e], x[e], squares);
  }
  const float scale = norm.weight ? rsqrtf(reduce_lanes(squares, Sum{}) / D + norm.epsilon) : 1;
#pragma unroll
  for (int e = 0; e < kEach; ++e) heads[warp][lane + e * kWarp] = x[e] = x[e] * scale * weight[e];
  __syncwarp();
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int i = lane + e * kWarp;
    const float turned = fmaf(x[e], cosine[e], heads[warp][partner[e]] * sine[e]);
    if (kv < 0) {
      a.q[(static_cast<size_t>(row) * a.q_heads + head) * D + i] = turned;
    } else if (page) {
      const int kv_head = kv - is_value * a.attention.kv_heads;
      page[cache_offset(D, kv_head, is_value, where.position % kPageSize) + i] =
          finite_half(turned);
    }
  }
}

struct AttendArguments {
  const float* q;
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

// Where the 16-byte chunk of a page's row (keys 0-63, values 64-127) lies in a stage. Chunks are
// permuted so that the eight rows of a matrix fall in different banks.
template <int D>
__device__ __forceinline__ uint32_t staged(int row, int chunk) {
  return row * D * 2 + 16 * (chunk ^ (D == 32 ? row / 2 % 4 : row % 8));
}

// A warp's 16 queries against one page after another. A lane serves queries g and g + 8.
template <int D>
struct RunningSoftmax {
  uint4 q[D / 16];
  int first_key[2], last_key[2];
  float peak[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // this lane's share
  float sums[D / 8][4] = {};

  __device__ __forceinline__ void add_page(uint32_t stage, int first_position, float scale) {
    const int lane = threadIdx.x % kWarp;
    float scores[kPageSize / 8][4] = {};
#pragma unroll
    for (int k = 0; k < D / 32; ++k) {
#pragma unroll
      for (int n = 0; n < kPageSize / 8; ++n) {
        const uint4 keys = load_matrices(stage + staged<D>(8 * n + lane % 8, 4 * k + lane / 8));
        mma(scores[n], q[2 * k], keys.x, keys.y);
        mma(scores[n], q[2 * k + 1], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) weigh(h, scores, first_position + lane % 4 * 2, scale);
#pragma unroll
    for (int k = 0; k < kPageSize / 16; ++k) {
      const auto pair = [&](int n, int i) {
        return as_word(__floats2half2_rn(scores[n][i], scores[n][i + 1]));
      };
      const uint4 weights = {pair(2 * k, 0), pair(2 * k, 2), pair(2 * k + 1, 0),
                             pair(2 * k + 1, 2)};
#pragma unroll
      for (int n = 0; n < D / 8; n += 2) {
        const uint4 values = load_matrices_transposed(
            stage + staged<D>(kPageSize + 16 * k + lane % 16, n + lane / 16));
        mma(sums[n], weights, values.x, values.y);
        mma(sums[n + 1], weights, values.z, values.w);
      }
    }
  }

  // Turns query h's scores into weights, and rescales its sums to the new peak.
  __device__ __forceinline__ void weigh(int h, float (&scores)[kPageSize / 8][4], int position,
                                        float scale) {
    float highest = peak[h];
#pragma unroll
    for (int j = 0; j < kPageSize / 4; ++j) {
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
    for (int j = 0; j < kPageSize / 4; ++j) {
      float& score = scores[j / 2][2 * h + j % 2];
      score = fast_exp2(score - base);
      total[h] += score;
    }
#pragma unroll
    for (int n = 0; n < D / 8; ++n) sums[n][2 * h] *= fade, sums[n][2 * h + 1] *= fade;
  }
};

template <int D>
__global__ void __launch_bounds__(kThreads) attend_kernel(AttendArguments a) {
  constexpr int kStageBytes = 2 * kPageSize * D * sizeof(half);
  extern __shared__ uint4 shared[];
  release_next();
  const Attention& attention = a.attention;
  const int lane = threadIdx.x % kWarp, split = blockIdx.x, kv_head = blockIdx.y;
  const Segment segment = a.step.segments[blockIdx.z / a.tiles];
  const int group = attention.heads / attention.kv_heads;

  // Query i of a segment is head i % group of its row i / group.
  const int begin = blockIdx.z % a.tiles * kQueryTile;
  const int end = min(begin + kQueryTile, segment.rows * group);
  const int first_key = attention.first_key(segment.position + begin / group);
  const int last_key = attention.last_key(segment.position + (end - 1) / group, segment);
  const int first_page =
      first_key / kPageSize + (split - first_key / kPageSize % kSplits + kSplits) % kSplits;
  const int pages = begin < end ? (last_key / kPageSize + kSplits - first_page) / kSplits : 0;
  const auto position_of = [&](int index) { return (first_page + index * kSplits) * kPageSize; };
  const auto find_page = [&](int index) -> const std::byte* {
    if (index >= pages) return nullptr;
    return attention.page(segment.pages, position_of(index)) + kv_head * kStageBytes;
  };

  if (pages == 0) return;  // some other block has a page, and awaits the previous kernel

  // The cache may still be being written, but asking L2 for it is always safe.
  const std::byte* upcoming[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    upcoming[i] = find_page(i);
    for (int at = 64 * threadIdx.x; upcoming[i] && at < kStageBytes; at += 64 * kThreads) {
      prefetch_l2(upcoming[i] + at);
    }
  }
  await_previous();

  const uint32_t ring = shared_address(shared);
  const auto request = [&](int index, const std::byte* page) {
    if (page) {
#pragma unroll
      for (int i = 0; i < kStageBytes / 16 / kThreads; ++i) {
        const int chunk = threadIdx.x + i * kThreads, row = chunk / (D / 8);
        const int key = position_of(index) + row % kPageSize;
        copy_async_or_zero(ring + index % kStages * kStageBytes + staged<D>(row, chunk % (D / 8)),
                           page + 16 * chunk, key >= first_key && key <= last_key);
      }
    }
    commit_copies();
  };
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) request(i, upcoming[i]);

  RunningSoftmax<D> softmax;
  const int warp_begin = begin + threadIdx.x / kWarp * 16;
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
    for (int k = 0; k < D / 16; ++k) {
      const auto pair = [&](int h, int offset) {
        const auto v =
            *reinterpret_cast<const float2*>(a.q + slot[h] * D + 16 * k + lane % 4 * 2 + offset);
        return saturated_pair(v.x, v.y);
      };
      softmax.q[k] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
    }
  }

  const std::byte* next = upcoming[kStages - 1];
  for (int index = 0; index < pages; ++index) {
    await_copies<kStages - 2>();
    __syncthreads();
    request(index + kStages - 1, next);
    next = find_page(index + kStages);
    if (active) softmax.add_page(ring + index % kStages * kStageBytes, position_of(index), a.scale);
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = reduce_lanes<4>(softmax.total[h], Sum{});
    if (warp_begin + lane / 4 + 8 * h >= end || total == 0) continue;
    const size_t part = slot[h] * kSplits + split;
    if (lane % 4 == 0) a.log_sums[part] = softmax.peak[h] + __log2f(total);
    auto* means = reinterpret_cast<uint4*>(a.means + part * D) + lane % 4;
    const float inverse = 1 / total;
#pragma unroll
    for (int n = 0; n < D / 8; n += 4) {
      const auto pair = [&](int i) {
        return saturated_pair(softmax.sums[n + i][2 * h] * inverse,
                              softmax.sums[n + i][2 * h + 1] * inverse);
      };
      means[n] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}

// A warp merges the splits that one head of one row can see, four columns to a lane.
template <int D>
__global__ void __launch_bounds__(kThreads) merge_kernel(AttendArguments a) {
  release_next();
  const int lane = threadIdx.x % kWarp, head = blockIdx.x * kWarps + threadIdx.x / kWarp;
  const Segment segment = a.step.segments[blockIdx.z];
  const int position = segment.position + blockIdx.y, row = segment.first_row + blockIdx.y;
  const int first_page = a.attention.first_key(position) / kPageSize;
  const int count =
      min(a.attention.last_key(position, segment) / kPageSize - first_page + 1, kSplits);
  await_previous();
  if (head >= a.attention.heads || blockIdx.y >= segment.rows) return;

  const size_t first_part = (static_cast<size_t>(row) * a.attention.heads + head) * kSplits;
  const auto part = [&](int i) { return first_part + (first_page + i) % kSplits; };
  const int column = 4 * lane % D;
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
  const int first = head * D + lane / 8 * 32 + lane % 2 * 16 + lane % 8 / 2 * 2;
  *reinterpret_cast<uint32_t*>(a.out.at(row, first)) = saturated_pair(sum.x, sum.y);
  *reinterpret_cast<uint32_t*>(a.out.at(row, first + 8)) = saturated_pair(sum.z, sum.w);
}

}  // namespace

void rotate_and_store(Stream& stream, const Partials& qkv, const QkvProjection& projection,
                      const Attention& attention, const Step& step, Queries q) {
  const int q_heads = projection.q.weight ? attention.heads : 0;
  const dim3 grid(ceil_div(q_heads + 2 * attention.kv_heads, kWarps), step.row_count);
  with_head_size(attention.head_size, [&](auto size) {
    stream.launch(rotate_kernel<size.value>, {grid, kThreads},
                  {qkv, q_heads, projection.q_norm, projection.k_norm, projection.rope, attention,
                   step.rows, q.values});
  });
}

void attend(Stream& stream, Queries q, const Attention& attention, float scale, const Step& step,
            Activations& out) {
  const size_t parts = static_cast<size_t>(step.row_count) * attention.heads * kSplits;
  const size_t mean_bytes = parts * attention.head_size * sizeof(half);
  std::byte* scratch = stream.scratch(mean_bytes + parts * sizeof(float));
  const int tiles =
      ceil_div(step.longest_segment * attention.heads / attention.kv_heads, kQueryTile);
  const AttendArguments arguments{q.values,
                                  attention,
                                  scale * 1.44269504F,
                                  step,
                                  tiles,
                                  reinterpret_cast<half*>(scratch),
                                  reinterpret_cast<float*>(scratch + mean_bytes),
                                  view_of(out)};
  const dim3 grid(kSplits, attention.kv_heads, step.segment_count * tiles);
  const bool spread = grid.x * grid.y * grid.z <= stream.device().multiProcessorCount;
  with_head_size(attention.head_size, [&](auto size) {
    stream.launch(attend_kernel<size.value>,
                  {grid, kThreads, kStages * attention.page_bytes() / attention.kv_heads, spread},
                  arguments);
    stream.launch(
        merge_kernel<size.value>,
        {dim3(ceil_div(attention.heads, kWarps), step.longest_segment, step.segment_count),
         kThreads},
        arguments);
  });
}

}  // namespace draftline::cuda
