// The layouts of weights, activations, split-K sums and KV cache pages in GPU memory.
//
// A matrix is cut into tiles of 16 outputs by 128 inputs; a K tile is one such run of 128 inputs.
// An MMA accepts any order of k, as long as both operands agree. So lane (g, t) of a warp, with
// g = lane / 4 and t = lane % 4, is given whole quantization groups: inputs 32t to 32t + 31 of
// outputs g and g + 8. It then needs one scale per output, not four.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/backend.h"

namespace draftline::cuda {

inline constexpr int kTileOutputs = 16;
inline constexpr int kTileInputs = 128;

struct WeightView {
  const std::byte* tiles;  // [K tile][tile], so that a grid of blocks reads memory in order
  const float* scales;     // [output]: undoes the power of two that fits its weights into fp16
  DType type;
  int outputs;
  int tile_count;  // per K tile, a multiple of 4. Outputs and inputs are padded with zero weights.
  int tile_bytes;

  DRAFTLINE_SHARED size_t offset(int k_tile, int index) const {
    return (static_cast<size_t>(k_tile) * tile_count + index) * tile_bytes;
  }
  DRAFTLINE_SHARED const std::byte* tile(int k_tile, int index) const {
    return tiles + offset(k_tile, index);
  }
};

// Rows of fp16 values, zero-padded to whole K tiles, and laid out as a matmul wants them in shared
// memory: [K tile][tile of 8 rows][half][row][chunk], so that it copies a K tile in one piece. A
// chunk of 16 bytes has one pair of columns from each of the K tile's four groups of 32, which is
// a pair for each t. Its place is XORed with the row: this is wgmma's 128-byte swizzle, and it also
// spares ldmatrix any bank conflict.
struct ActivationsView {
  uint16_t* values;
  // [max_rows]: the bound on each row's magnitude that chose its scale (row_scale.cuh).
  float* bounds;
  int max_rows;

  // Distances, in values.
  static constexpr int kChunk = 8, kLine = 8 * kChunk, kHalf = 8 * kLine, kRowTile = 2 * kHalf;

  // Where a row has chunk 0 to 15, from the start of a K tile.
  DRAFTLINE_SHARED static constexpr int chunk_offset(unsigned row, unsigned chunk) {
    return static_cast<int>(row / 8 * kRowTile + chunk / 8 * kHalf + row % 8 * kLine +
                            (chunk ^ row) % 8 * kChunk);
  }
  DRAFTLINE_SHARED int offset(unsigned row, unsigned column) const {
    return static_cast<int>(column / kTileInputs * max_rows * kTileInputs + column / 32 % 4 * 2 +
                            column % 2) +
           chunk_offset(row, column / 2 % 16);
  }
  DRAFTLINE_SHARED uint16_t* at(int row, int column) const { return values + offset(row, column); }
  DRAFTLINE_SHARED uint16_t* k_tile(int index) const {
    return values + static_cast<size_t>(index) * max_rows * kTileInputs;
  }

  // Pair number `pair` of a run of 4 or 8 aligned columns, given the offset of the first.
  DRAFTLINE_SHARED uint32_t& pair_of_run(int first, int pair) const {
    return *reinterpret_cast<uint32_t*>(values + (first ^ pair * kChunk));
  }
  // From a column of an even row to the same column of the next.
  DRAFTLINE_SHARED static int to_odd_row(int column) {
    return kLine + (column & 2 ? -kChunk : kChunk);
  }
};

// The partial sums of a split-K matmul, [split][row][column]. The next kernel adds the splits.
struct SplitKSums {
  static constexpr int kMaxSplits = 8;

  float* values;
  int splits;
  int rows;
  int columns;

  DRAFTLINE_SHARED float* at(int split, int row, int column) const {
    return values + (static_cast<size_t>(split) * rows + row) * columns + column;
  }
};

class Prefetcher;  // offload/prefetcher.h

struct PackedWeight final : Weight {
  using Weight::Weight;

  size_t tile_bytes() const { return view.offset(ceil_div(inputs, kTileInputs), 0); }

  Memory tiles, scales;
  Prefetcher* prefetcher = nullptr;  // set if the tiles are in host memory
  WeightView view{};
  std::vector<float> tile_norms;  // [tile]: the largest finite L2 norm among its outputs' weights
};

struct Fp16Activations final : Activations {
  using Activations::Activations;
  Memory memory;
  ActivationsView view{};
};

inline const WeightView& view_of(const Weight& weight) {
  return static_cast<const PackedWeight&>(weight).view;
}

inline const ActivationsView& view_of(const Activations& rows) {
  return static_cast<const Fp16Activations&>(rows).view;
}

// By Cauchy-Schwarz, none of `count` outputs from `first` exceeds this times the input's L2 norm.
inline float max_row_norm(const Weight& weight, int first, int count) {
  const float* norms = static_cast<const PackedWeight&>(weight).tile_norms.data();
  return *std::max_element(norms + first / kTileOutputs,
                           norms + ceil_div(first + count, kTileOutputs));
}

// Byte offsets in a KV cache page. Each KV head has its entries, [keys, values][slot][head_size],
// which are fp16 or 8-bit codes. Codes are followed by their bf16 scales, [keys, values][slot].
struct CachePage {
  int head_size;
  KvType type;

  DRAFTLINE_SHARED constexpr int entry_bytes() const {
    return type == KvType::Q8 ? head_size : 2 * head_size;
  }
  DRAFTLINE_SHARED constexpr int head(int kv_head) const {
    return kv_head * 2 * kPageSize * (entry_bytes() + (type == KvType::Q8 ? 2 : 0));
  }
  DRAFTLINE_SHARED constexpr int entry(int kv_head, bool values, int slot) const {
    return head(kv_head) + (values * kPageSize + slot) * entry_bytes();
  }
  DRAFTLINE_SHARED constexpr int scale(int kv_head, bool values, int slot) const {
    return entry(kv_head, true, kPageSize) + 2 * (values * kPageSize + slot);
  }
};

}  // namespace draftline::cuda
