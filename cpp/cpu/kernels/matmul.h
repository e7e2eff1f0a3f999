// One panel of a matrix product: cuts the rows into register tiles and applies the epilogue.
#pragma once

#include "cpu/kernels/float_tile.h"
#include "cpu/kernels/integer_tile.h"

namespace draftline::cpu {
namespace {

// How far ahead of a lone tile to prefetch: past memory's latency, and well within the L1 cache.
constexpr size_t kPrefetchDistance = 2048;

template <Combine kCombine>
void finish_tile(const Product& product, const float* tile, int panel, int first_row, int rows) {
  for (int part = 0; part < kParts; ++part) {
    const int column = panel * kPanel + part * kLanes;
    const int count = product.outputs - column;
    if (count <= 0) return;
    const Floats bias = product.bias ? load_first(product.bias + column, count) : Floats{};
    const float scale = product.scale;
    const size_t stride = product.out_stride;
    float* out = product.out + first_row * stride + column;
    for (int r = 0; r < rows; ++r, out += stride) {
      Floats y = (load<Floats>(tile + r * kPanel + part * kLanes) + bias) * scale;
      if constexpr (kCombine == Combine::Add) {
        y += load_first(out, count);
      } else if constexpr (kCombine == Combine::Gate) {
        const Floats gate = load_first(out, count);
        y *= gate / (1.0F + exponential(-gate));
      } else if constexpr (kCombine == Combine::Cap) {
        const Floats growth = exponential(y * (2 / product.softcap));
        y = (growth - 1.0F) / (growth + 1.0F) * product.softcap;
      }
      store_first(out, count, y);
    }
  }
}

constexpr decltype(&finish_tile<Combine::Store>) kFinishers[] = {
    finish_tile<Combine::Store>, finish_tile<Combine::Add>, finish_tile<Combine::Gate>,
    finish_tile<Combine::Cap>};

template <typename Type>
concept Quantized = requires { typename Type::Input; };

// Calls the instance for `rows`, which is at most kRows.
template <typename Type, int kRows>
DRAFTLINE_INLINE void multiply_tile(const Product& product, const std::byte* panel,
                                    const std::byte* input, int rows, Prefetcher prefetcher,
                                    float* tile) {
  if constexpr (!Quantized<Type>) {
    multiply_floats<Type, kRows, 1>(
        {panel, 0, reinterpret_cast<const float*>(input), product.input_stride / sizeof(float),
         product.inputs, tile, kPanel, false, prefetcher},
        rows);
  } else if (rows == kRows) {
    IntegerTile<Type, kRows>::multiply(panel, product.inputs, input, product.input_stride,
                                       prefetcher, tile);
  } else if constexpr (kRows > 1) {
    multiply_tile<Type, kRows - 1>(product, panel, input, rows, prefetcher, tile);
  }
}

template <typename Type>
void multiply_panel(const Product& product, int panel, int first_row, int rows) {
  constexpr int kRows = Quantized<Type> ? kIntegerTileRows : kFloatTileRows;
  const std::byte* weights = product.weights + panel * product.panel_bytes;
  const int tiles = ceil_div(rows, kRows);
  // Only the first tile would wait for memory, so several share the fetching of the next panel.
  const int steps = Quantized<Type> ? product.inputs / kGroup : product.inputs;
  Prefetcher prefetcher{weights + (tiles == 1 ? kPrefetchDistance : product.panel_bytes),
                        product.panel_bytes / (steps * tiles)};
  alignas(kCacheLine) float tile[kRows * kPanel];
  for (int left = tiles; left > 0; --left) {
    const int count = ceil_div(rows, left);
    multiply_tile<Type, kRows>(product, weights, product.input + first_row * product.input_stride,
                               count, prefetcher, tile);
    kFinishers[static_cast<int>(product.combine)](product, tile, panel, first_row, count);
    prefetcher.next += prefetcher.step * steps;
    first_row += count;
    rows -= count;
  }
}

template <typename Type>
TypeKernels kernels_of() {
  if constexpr (Quantized<Type>) {
    using Input = typename Type::Input;
    return {{Input::quantize, Input::kValues, sizeof(Input)}, multiply_panel<Type>};
  } else {
    return {{nullptr, 1, sizeof(float)}, multiply_panel<Type>};
  }
}

inline TypeKernels for_type(DType type) {
  switch (type) {
    case DType::F32:
      return kernels_of<F32>();
    case DType::F16:
      return kernels_of<F16>();
    case DType::BF16:
      return kernels_of<BF16>();
    case DType::Q8_0:
      return kernels_of<Q8_0>();
    case DType::Q4_0:
      return kernels_of<Small<false, false>>();
    case DType::Q4_1:
      return kernels_of<Small<false, true>>();
    case DType::Q5_0:
      return kernels_of<Small<true, false>>();
    case DType::Q5_1:
      return kernels_of<Small<true, true>>();
    case DType::Q4_K:
      return kernels_of<WithMinima<false>>();
    case DType::Q5_K:
      return kernels_of<WithMinima<true>>();
    case DType::Q6_K:
      return kernels_of<Q6_K>();
  }
  return {};
}

}  // namespace
}  // namespace draftline::cpu
