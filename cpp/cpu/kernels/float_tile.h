// Panels of floating-point numbers times a few rows of floats: the unquantized weight types, and
// both matmuls of attention. Every output is one chain of multiply-adds in index order.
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

template <typename Type, int kRows, int kPanels>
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
      const Floats value = splat(rows[r * row_stride]);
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

  // A whole panel of weights, as IntegerTile::multiply.
  static void multiply(const MatmulArgs& args, const Levels&, int panel, int first_row,
                       int tile_index, int tiles, float* out) {
    constexpr size_t kColumnBytes = kPanel * Type::kBytes;
    PanelReader<kGroup * kColumnBytes, 1> reader(args.weights, panel, args.inputs / kGroup,
                                                 tile_index, tiles);
    const size_t stride = args.input_stride / sizeof(float);
    const float* rows = reinterpret_cast<const float*>(args.input) + first_row * stride;
    FloatTile tile;
    for (const float* end = rows + args.inputs; rows < end; rows += kGroup) {
      const std::byte* block = reader.next();
      reader.prefetch();
      DRAFTLINE_NO_UNROLL
      for (int i = 0; i < kGroup; ++i) tile.add(block + i * kColumnBytes, 0, rows + i, stride);
    }
    tile.write(out, kPanel);
  }

 private:
  static constexpr int kVectors = kPanels * kParts;

  Floats sums_[kRows][kVectors] = {};
};

}  // namespace
}  // namespace draftline::cpu
