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
  // fp16 [K tile][kMaxRows][128], zero-padded, so that a matmul copies a K tile in one piece.
  uint16_t* values;
  // [kMaxRows]: the bound on each row's magnitude that chose its scale (row_scale.cuh).
  float* bounds;

  DRAFTLINE_SHARED uint16_t* k_tile(int index, int row) const {
    return values + (static_cast<size_t>(index) * kMaxRows + row) * kTileInputs;
  }
  // Within a K tile, the four runs of 8 values that lanes t = 0 to 3 need together are adjacent.
  // Odd rows are swizzled, so that two rows are read from shared memory without a bank conflict.
  DRAFTLINE_SHARED uint16_t* at(int row, int column) const {
    const int permuted = (column & 7) | (column & 0x18) << 2 | (column & 0x60) >> 2;
    return k_tile(column >> 7, row) + (permuted ^ (row & 1) << 5);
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

struct PackedWeight final : Weight {
  using Weight::Weight;
  Memory tiles, scales;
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

// A KV cache page is fp16 [KV head][keys, values][slot][head_size].
DRAFTLINE_SHARED size_t cache_offset(int head_size, int kv_head, bool values, int slot) {
  return ((size_t{2} * kv_head + values) * kPageSize + slot) * head_size;
}

}  // namespace draftline::cuda
