// The meaning of GGUF's quantized blocks, stated once for every back end's repacking. Each type's
// bytes are read by quant/read_group.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/half.h"

namespace draftline {

inline constexpr int kGroup = 32;

// What a type's codes stand for, where that is not their distance from a zero.
struct Levels {
  float step = 1;
  int count = 0;
  int8_t value[16] = {};
};

DRAFTLINE_SHARED constexpr Levels levels_of(DType type) {
  using enum DType;
  switch (type) {
    case IQ1_S:
    case IQ1_M:
      return {0.125F, 8, {-7, 1, 9, 0, -9, -1, 7, 0}};
    case IQ2_XXS:
    case IQ2_XS:
    case IQ2_S:
      return {0.125F, 8, {8, 25, 43, 0, -8, -25, -43, 0}};
    case IQ3_XXS:
      return {0.25F, 16, {-4, -12, -20, -28, -36, -44, -52, -62, 4, 12, 20, 28, 36, 44, 52, 62}};
    case IQ3_S:
      return {1, 16, {-1, -3, -5, -7, -9, -11, -13, -15, 1, 3, 5, 7, 9, 11, 13, 15}};
    case IQ4_NL:
    case IQ4_XS:
      return {1, 16, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
    case MXFP4:
    case NVFP4:
      return {0.5F, 16, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
    default:
      return {};
  }
}

// Thirty-two consecutive weights of a row, in a form that every quantized type fits:
//   weight[i] = step * d * scale[i / 16] * level(code[i]) + offset_d * offset[i / 16]
struct Group {
  uint8_t code[kGroup] = {};
  int zero = 0;  // without levels, level(code) = code - zero
  float d = 0;
  float offset_d = 0;
  int scale[2] = {1, 1};
  int offset[2] = {0, 0};
};

DRAFTLINE_SHARED constexpr bool is_float(DType type) {
  return type == DType::F32 || type == DType::F16 || type == DType::BF16;
}

namespace blocks {

DRAFTLINE_SHARED uint16_t u16(const uint8_t* at) { return at[0] | at[1] << 8; }
DRAFTLINE_SHARED uint32_t u32(const uint8_t* at) { return u16(at) | uint32_t{u16(at + 2)} << 16; }
DRAFTLINE_SHARED float f16(const uint8_t* at) { return half_to_float(u16(at)); }

}  // namespace blocks

// One value of a row of F32, F16 or BF16.
DRAFTLINE_SHARED float read_float(DType type, const std::byte* row, int64_t index) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(row);
  if (type == DType::F16) return blocks::f16(bytes + 2 * index);
  if (type == DType::BF16) return bfloat_to_float(blocks::u16(bytes + 2 * index));
  return float_of(blocks::u32(bytes + 4 * index));
}

// The row is of `type`, or of a type that was rewritten as it and brings its own `levels`.
void dequantize_row(DType type, const Levels& levels, const std::byte* row, int64_t columns,
                    float* out);

inline void dequantize_row(DType type, const std::byte* row, int64_t columns, float* out) {
  dequantize_row(type, levels_of(type), row, columns, out);
}

}  // namespace draftline
