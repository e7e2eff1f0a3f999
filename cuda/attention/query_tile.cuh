// What a block of any attention kernel works on: a tile of queries, and some splits of the keys.
//
// Page p of a sequence belongs to split p % 16. Each split has an online softmax of its own, and a
// second kernel merges a row's splits. So the work is even at any length, the grid does not depend
// on the length, and the order of every sum follows from absolute positions alone.
#pragma once

#include "cuda/attention/hadamard.cuh"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/common/head_size.h"
#include "cuda/common/layout.h"

namespace draftline::cuda {

inline constexpr int kAttentionSplits = 16;

struct AttentionArguments {
  Queries q;
  Attention attention;
  float scale;  // times log2(e)
  ForwardBatch batch;
  int tiles;       // of queries, per sequence
  half* partials;  // [row][head][split][padded head], as OnlineSoftmax::store leaves them
  float* lses;     // [row][head][split]
  ActivationsView out;
};

// The grid is [group of splits][KV head][sequence][tile]. Query i of a sequence is head i % group
// of the KV head's group, in the sequence's row i / group; so under GQA they share each page read.
struct QueryTile {
  __device__ __forceinline__ QueryTile(const AttentionArguments& a, int tile_queries)
      : slice(a.batch.slices[blockIdx.z / a.tiles]),
        group(a.attention.heads / a.attention.kv_heads),
        // The last tile sees the most keys, so it starts first.
        begin((a.tiles - 1 - blockIdx.z % a.tiles) * tile_queries),
        end(min(begin + tile_queries, slice.rows * group)),
        first_key(a.attention.first_key(slice.position + begin / group)),
        last_key(begin < end ? a.attention.last_key(slice.position + (end - 1) / group, slice)
                             : -kPageSize),
        last_page(last_key / kPageSize) {}

  // The block takes every gridDim.x'th split that the tile can see, one after another. These three
  // walk through the pages of those splits.
  __device__ __forceinline__ int first_page() const { return first_key / kPageSize + blockIdx.x; }
  __device__ __forceinline__ bool has(int page) const { return page <= last_page; }
  __device__ __forceinline__ int next_page(int page) const {
    if (!has(page) || !ends_split(page)) return page + kAttentionSplits;
    const int offset = (page - first_key / kPageSize) % kAttentionSplits + gridDim.x;
    return offset < kAttentionSplits ? first_key / kPageSize + offset : page + kAttentionSplits;
  }
  __device__ __forceinline__ bool ends_split(int page) const {
    return !has(page + kAttentionSplits);
  }

  // Null past the last page. This is a load, and any use of its result stalls the warp. So kernels
  // find a page a stage before they read from it.
  __device__ __forceinline__ const std::byte* find(const Attention& attention, int page) const {
    return has(page) ? attention.page(slice.pages, page * kPageSize) : nullptr;
  }
  __device__ __forceinline__ bool sees(int key) const {
    return key >= first_key && key <= last_key;
  }

  SequenceSlice slice;
  int group;
  int begin, end;           // queries
  int first_key, last_key;  // that any of them sees
  int last_page;
};

// A warp's 16 queries of a tile, for heads of `Size` that are padded to D.
template <int Size, int PartSize = Tiling<kPadded<Size>>::kPartSize, int D = kPadded<Size>>
struct WarpQueries : OnlineSoftmax<D, PartSize> {
  using Softmax = OnlineSoftmax<D, PartSize>;
  using Floats = float[2][Softmax::kPartSize / 4];  // columns 8i + 2t and the next, for each i

  __device__ __forceinline__ WarpQueries(const AttentionArguments& a, const QueryTile& tile,
                                         int first_query, int first_column) {
    this->first_chunk = first_column / 8;
    this->reset();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = first_query + threadIdx.x % kWarp / 4 + 8 * h;
      const int query = min(own, tile.end - 1), row = query / tile.group;
      valid[h] = own < tile.end;
      index[h] = computed_now((tile.slice.first_row + row) * a.attention.heads +
                              blockIdx.y * tile.group + query % tile.group);
      this->first_key[h] = a.attention.first_key(tile.slice.position + row);
      this->last_key[h] = a.attention.last_key(tile.slice.position + row, tile.slice);
    }
  }

  // Loading and rounding are apart, so that other work can hide the loads' latency.
  __device__ __forceinline__ void load(const AttentionArguments& a, Floats& floats) const {
#pragma unroll
    for (int i = 0; i < Softmax::kPartSize / 4; ++i) {
      const int column = 8 * (this->first_chunk + i / 2) + threadIdx.x % 4 * 2;
      const float* at = a.q.values + static_cast<size_t>(index[i % 2]) * Size + column;
      const float2 pair = i / 2 * 8 < Size ? *reinterpret_cast<const float2*>(at) : float2{};
      floats[i % 2][i / 2 * 2] = pair.x, floats[i % 2][i / 2 * 2 + 1] = pair.y;
    }
  }
  // As the keys of a q8 cache were.
  __device__ __forceinline__ static void rotate(Floats& floats) {
    struct Layout {
      __device__ static int in_lane(int stride) { return stride == 1 ? 1 : stride / 8 * 2; }
      __device__ static int across(int stride) { return stride / 2; }
    };
    hadamard<Size, Layout>(floats[0]);
    hadamard<Size, Layout>(floats[1]);
  }
  __device__ __forceinline__ void round_to_fp16(const Floats& floats) {
#pragma unroll
    for (int k = 0; k < Softmax::kPartSize / 16; ++k) {
      const auto pair = [&](int h, int i) {
        return pack_fp16(floats[h][2 * i], floats[h][2 * i + 1]);
      };
      this->q[k] = {pair(0, 2 * k), pair(1, 2 * k), pair(0, 2 * k + 1), pair(1, 2 * k + 1)};
    }
  }

  // Stores the result for the split of `page`. Before another split, reset() must follow.
  __device__ __forceinline__ void finish_split(const AttentionArguments& a, int page) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const size_t at = static_cast<size_t>(index[h]) * kAttentionSplits + page % kAttentionSplits;
      this->store(h, valid[h], a.lses + at, a.partials + at * D);
    }
  }

  int index[2];  // row * heads + head
  bool valid[2];
};

}  // namespace draftline::cuda
