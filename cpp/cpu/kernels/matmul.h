// One panel of a matmul: cuts the rows into register tiles and applies the epilogue.
#pragma once

#include "cpu/kernels/float_tile.h"
#include "cpu/kernels/integer_tile.h"

namespace draftline::cpu {
namespace {

template <Epilogue kEpilogue>
void finish_tile(const MatmulArgs& args, const float* tile, int panel, int first_row, int rows) {
  for (int part = 0; part < kParts; ++part) {
    const int column = panel * kPanel + part * kLanes;
    const int count = args.outputs - column;
    if (count <= 0) return;
    const Floats bias = args.bias ? load_first(args.bias + column, count) : Floats{};
    const float scale = args.scale, weight_scale = args.weight_scale;
    const size_t stride = args.out_stride;
    float* out = args.out + first_row * stride + (column - args.first_output);
    for (int r = 0; r < rows; ++r, out += stride) {
      Floats y = (load<Floats>(tile + r * kPanel + part * kLanes) * weight_scale + bias) * scale;
      if constexpr (kEpilogue == Epilogue::Add) {
        y += load_first(out, count);
      } else if constexpr (kEpilogue == Epilogue::Gate) {
        y = gated(args.gating, load_first(out, count), y);
      } else if constexpr (kEpilogue == Epilogue::Cap) {
        const Floats growth = exponential(y * (2 / args.softcap));
        y = nan_unless_finite(y, (growth - 1.0F) / (growth + 1.0F) * args.softcap);
      }
      store_first(out, count, y);
    }
  }
}

constexpr decltype(&finish_tile<Epilogue::Store>) kFinishers[] = {
    finish_tile<Epilogue::Store>, finish_tile<Epilogue::Add>, finish_tile<Epilogue::Gate>,
    finish_tile<Epilogue::Cap>};

template <typename Type>
concept Quantized = requires { typename Type::Input; };

template <typename Type, int kRows>
constexpr auto tile_kernel() {
  if constexpr (Quantized<Type>) {
    return IntegerTile<Type, kRows>::multiply;
  } else {
    return multiply_floats<Type, kRows>;
  }
}

// Entry i takes i + 1 rows.
template <typename Type, int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...>) {
  return std::array{tile_kernel<Type, kIndex + 1>()...};
}

template <typename Type, DType kLevelsOf>
void multiply_panel(const MatmulArgs& args, int panel, int first_row, int rows) {
  static constexpr Levels kLevels = levels_of(kLevelsOf);
  constexpr int kRows = Quantized<Type> ? kIntegerTileRows : kFloatTileRows;
  static constexpr auto kTiles = tile_kernels<Type>(std::make_integer_sequence<int, kRows>());
  alignas(kCacheLine) float sums[kRows * kPanel];
  const int tiles = ceil_div(rows, kRows);
  for (int tile = 0; tile < tiles; ++tile) {
    const int count = ceil_div(rows, tiles - tile);
    kTiles[count - 1](args, kLevels, panel, first_row, tile, tiles, sums);
    kFinishers[static_cast<int>(args.epilogue)](args, sums, panel, first_row, count);
    first_row += count;
    rows -= count;
  }
}

// Types that differ only in their levels share their tile kernels.
template <typename Type, DType kLevelsOf = DType::F32>
TypeKernels kernels_of() {
  if constexpr (Quantized<Type>) {
    using Input = typename Type::Input;
    return {{Input::quantize, Input::kValues, sizeof(Input)}, multiply_panel<Type, kLevelsOf>};
  } else {
    return {{nullptr, 1, sizeof(float)}, multiply_panel<Type, kLevelsOf>};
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
    case DType::Q2_K:
    case DType::TQ1_0:
    case DType::TQ2_0:
      return kernels_of<Q2_K>();
    case DType::Q3_K:
      return kernels_of<Q3_K>();
    case DType::IQ1_S:
    case DType::IQ1_M:
      return kernels_of<ThreeBitLevels, DType::IQ1_S>();
    case DType::IQ2_XS:
    case DType::IQ2_S:
      return kernels_of<ThreeBitLevels, DType::IQ2_XS>();
    case DType::IQ2_XXS:
      return kernels_of<IQ2_XXS, DType::IQ2_XXS>();
    case DType::IQ3_XXS:
      return kernels_of<IQ4_XS, DType::IQ3_XXS>();
    case DType::IQ3_S:
      return kernels_of<IQ4_XS, DType::IQ3_S>();
    case DType::IQ4_XS:
      return kernels_of<IQ4_XS, DType::IQ4_XS>();
    case DType::IQ4_NL:
      return kernels_of<IQ4_NL, DType::IQ4_NL>();
    case DType::MXFP4:
      return kernels_of<MXFP4, DType::MXFP4>();
    case DType::NVFP4:
      return kernels_of<NVFP4, DType::NVFP4>();
  }
  return {};
}

}  // namespace
}  // namespace draftline::cpu
