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

struct ActivationsView {
  // fp16 [K tile][max_rows][128], zero-padded, so that a matmul copies a K tile in one piece.
  uint16_t* values;
  // [max_rows]: the bound on each row's magnitude that chose its scale (row_scale.cuh).
  float* bounds;
  int max_rows;

  DRAFTLINE_SHARED uint16_t* k_tile(int index, int row) const {
    return values + static_cast<size_t>(index * max_rows + row) * kTileInputs;
  }
  // Within a K tile, the four runs of 8 values that lanes t = 0 to 3 need together are adjacent.
  // Odd rows are swizzled, so that two rows are read from shared memory without a bank conflict.
  DRAFTLINE_SHARED uint16_t* at(int row, int column) const {
    const int permuted = (column & 7) | (column & 0x18) << 2 | (column & 0x60) >> 2;
    return k_tile(column >> 7, row) + (permuted ^ (row & 1) << 5);
  }
  // Two distances that follow from that: from an even row to the next, and from a column in the
  // first half of a group of 32 to the column 16 on.
  DRAFTLINE_SHARED static int to_odd_row(int column) {
    return kTileInputs + (column & 8 ? -32 : 32);
  }
  static constexpr int kToSecondHalf = 64;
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
