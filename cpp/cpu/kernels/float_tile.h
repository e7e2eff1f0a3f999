// Panels of floating-point numbers times a few rows of floats: the unquantized weight types, and
// both matmuls of attention. Every sum is one chain of multiply-adds in index order.
#pragma once

#include "cpu/kernels/panel_reader.h"

namespace draftline::cpu {
namespace {

struct F32 {
  static constexpr int kBytes = 4;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) { return load<Floats>(at); }
};
struct F16 {
  static constexpr int kBytes = 2;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) { return from_fp16(at); }
};
struct BF16 {
  static constexpr int kBytes = 2;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) { return from_bf16(at); }
};

// kRows by kPanels * kPanel sums. With kColumns of 2, a column of the rows is a pair of values: the
// first multiplies the even lanes, and the second the odd ones.
template <typename Type, int kRows, int kPanels, int kColumns = 1>
class FloatTile {
 public:
  DRAFTLINE_INLINE void read(const float* from, size_t stride) {
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DRAFTLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = load<Floats>(from + r * stride + v * kLanes);
    }
  }

  // Adds the outer product of one column of the panels and one column of the rows.
  DRAFTLINE_INLINE void add(const std::byte* panels, size_t panel_bytes, const float* rows,
                            size_t row_stride) {
    Floats weights[kVectors];
    DRAFTLINE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] =
          Type::read(panels + v / kParts * panel_bytes + v % kParts * kLanes * Type::kBytes);
    }
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats value =
          kColumns == 1 ? splat(rows[r * row_stride]) : splat_pair(rows + r * row_stride);
      DRAFTLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = fused(weights[v], value, sums_[r][v]);
    }
  }

  DRAFTLINE_INLINE void write(float* to, size_t stride) const {
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DRAFTLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(to + r * stride + v * kLanes, sums_[r][v]);
    }
  }

  // Writes [kRows][kPanel] outputs, each the sum of two neighbouring lanes.
  DRAFTLINE_INLINE void write_pair_sums(float* to) const {
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DRAFTLINE_UNROLL
      for (int v = 0; v < kParts; ++v) {
        store(to + r * kPanel + v * kLanes, add_pairs(sums_[r][2 * v], sums_[r][2 * v + 1]));
      }
    }
  }

 private:
  static constexpr int kVectors = kPanels * kParts;

  Floats sums_[kRows][kVectors] = {};
};

// A whole panel of weights, as IntegerTile::multiply.
//
// Where a panel's column is a single vector, every multiply-add would need a broadcast of its own,
// and a lone row would wait on one chain of them. With kPairedColumns, 16-bit weights are therefore
// stored two columns at a time, as [kPanel][2]. That is two vectors for one 64-bit broadcast, and
// an output is its sum over the even columns plus its sum over the odd ones.
template <typename Type, int kRows>
void multiply_floats(const MatmulArgs& args, const Levels&, int panel, int first_row,
                     int tile_index, int tiles, float* out) {
  constexpr int kColumns = kPairedColumns && Type::kBytes == 2 ? 2 : 1;
  constexpr size_t kColumnBytes = kPanel * Type::kBytes;
  // Columns for each prefetch. Longer bursts from one stripe would cost a quarter of the bandwidth.
  constexpr int kBurst = 4 * kCacheLine / kColumnBytes;

  PanelReader<kGroup * kColumnBytes, kGroup / kBurst> reader(
      args.weights, panel, args.inputs / kGroup, tile_index, tiles);
  const size_t stride = args.input_stride / sizeof(float);
  const float* rows = reinterpret_cast<const float*>(args.input) + first_row * stride;
  FloatTile<Type, kRows, kColumns, kColumns> tile;
  for (const float* end = rows + args.inputs; rows < end; rows += kGroup) {
    const std::byte* block = reader.next();
    DRAFTLINE_NO_UNROLL
    for (int burst = 0; burst < kGroup; burst += kBurst) {
      reader.prefetch();
      DRAFTLINE_NO_UNROLL
      for (int i = burst; i < burst + kBurst; i += kColumns) {
        tile.add(block + i * kColumnBytes, kColumnBytes, rows + i, stride);
      }
    }
  }
  if constexpr (kColumns == 1) {
    tile.write(out, kPanel);
  } else {
    tile.write_pair_sums(out);
  }
}

}  // namespace
}  // namespace draftline::cpu
