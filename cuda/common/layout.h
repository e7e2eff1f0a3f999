// How weights and activations lie in GPU memory.
//
// A matrix is cut into tiles of 16 outputs by 128 inputs. A tensor core does not care which input
// is called k, as long as both operands agree, so lane (g, t) of a warp is given whole groups:
// inputs 32t to 32t + 31 of outputs g and g + 8. It then needs one scale per output, not four.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/backend.h"

namespace draftline::cuda {

inline constexpr int kTileOutputs = 16;
inline constexpr int kTileInputs = 128;

struct MatrixView {
  const std::byte* tiles;  // [slice of 128 inputs][tile]: a grid of blocks sweeps memory in order
  const float* scales;     // per output: undoes the power of two that fits its weights to halves
  DType type;
  int outputs;
  int tile_count;  // a multiple of 4; the last outputs and inputs may be padding, with zero weights
  int tile_bytes;

  DRAFTLINE_SHARED size_t offset(int slice, int tile) const {
    return (static_cast<size_t>(slice) * tile_count + tile) * tile_bytes;
  }
  DRAFTLINE_SHARED const std::byte* tile(int slice, int index) const {
    return tiles + offset(slice, index);
  }
};

// Halves, [slice][kMaxRows][128] and zero-padded, so that a product copies them in one piece.
struct RowsView {
  uint16_t* halves;

  DRAFTLINE_SHARED uint16_t* slice(int index, int row) const {
    return halves + (static_cast<size_t>(index) * kMaxRows + row) * kTileInputs;
  }
  // The runs of 8 that the four lanes t need at one time are side by side, and odd rows swap them
  // with their neighbours, so that two rows are read from shared memory without conflict.
  DRAFTLINE_SHARED uint16_t* at(int row, int column) const {
    const int shuffled = (column & 7) | (column & 0x18) << 2 | (column & 0x60) >> 2;
    return slice(column >> 7, row) + (shuffled ^ (row & 1) << 5);
  }
};

// A product that was split along its inputs, [split][row][column]. Its consumer adds the splits.
struct Partials {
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
  MatrixView view{};
};

struct HalfRows final : Activations {
  using Activations::Activations;
  Memory memory;
  RowsView view{};
};

inline const MatrixView& view_of(const Weight& weight) {
  return static_cast<const PackedWeight&>(weight).view;
}

inline const RowsView& view_of(const Activations& rows) {
  return static_cast<const HalfRows&>(rows).view;
}

// A page holds [KV head][keys, values][slot][head_size] halves.
DRAFTLINE_SHARED size_t cache_offset(int head_size, int kv_head, bool values, int slot) {
  return ((size_t{2} * kv_head + values) * kPageSize + slot) * head_size;
}

}  // namespace draftline::cuda
