// Panels of floating-point numbers times a few rows of floats: the unquantized weight types, and
// both products of attention. Every output is one chain of multiply-adds in index order.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

struct F32 {
  static constexpr int kBytes = 4;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) { return load<Floats>(at); }
};
struct F16 {
  static constexpr int kBytes = 2;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) { return from_halves(at); }
};
struct BF16 {
  static constexpr int kBytes = 2;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) { return from_bfloats(at); }
};

// out[r][column] (+)= the sum over i < length of rows[r][i] * panels[column / kPanel][i][column]
struct FloatProduct {
  const std::byte* panels;
  size_t panel_bytes;
  const float* rows;
  size_t row_stride;
  int length;
  float* out;
  size_t out_stride;
  bool accumulate;
  Prefetcher prefetcher;  // advanced for each i
};

template <typename Type, int kRows, int kPanels>
void multiply_floats(const FloatProduct& product) {
  constexpr int kVectors = kPanels * kParts;
  Floats sums[kRows][kVectors] = {};
  if (product.accumulate) {
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DRAFTLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load<Floats>(product.out + r * product.out_stride + v * kLanes);
      }
    }
  }
  Prefetcher prefetcher = product.prefetcher;
  const std::byte* column = product.panels;
  for (int i = 0; i < product.length; ++i, column += kPanel * Type::kBytes) {
    prefetcher.advance<kPanels * kPanel * Type::kBytes>();
    Floats weights[kVectors];
    DRAFTLINE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = Type::read(column + v / kParts * product.panel_bytes +
                              v % kParts * kLanes * Type::kBytes);
    }
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats value = splat(product.rows[r * product.row_stride + i]);
      DRAFTLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fused(weights[v], value, sums[r][v]);
    }
  }
  float* const out = product.out;
  const size_t stride = product.out_stride;
  DRAFTLINE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    DRAFTLINE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + r * stride + v * kLanes, sums[r][v]);
  }
}

// Calls the instance for `rows`, which is at most kRows.
template <typename Type, int kRows, int kPanels>
DRAFTLINE_INLINE void multiply_floats(const FloatProduct& product, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_floats<Type, kRows - 1, kPanels>(product, rows);
  }
  multiply_floats<Type, kRows, kPanels>(product);
}

}  // namespace
}  // namespace draftline::cpu
