// The meaning of GGUF's quantized blocks, stated once for every back end's repacking.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/half.h"

namespace draftline {

inline constexpr int kGroup = 32;

// Thirty-two consecutive weights of a row, in a form that every quantized type fits:
//   weight[i] = d * scale[i / 16] * (code[i] - zero) + offset_d * offset
struct Group {
  uint8_t code[kGroup];
  int zero;
  uint16_t d;         // half
  uint16_t offset_d;  // half
  int scale[2];       // 1 outside the K types
  int offset;         // 1 for Q4_1 and Q5_1, minus the 6-bit minimum for Q4_K and Q5_K, else 0

  DRAFTLINE_SHARED float weight(int i) const {
    const int own_scale = scale[i / 16];
    return half_to_float(d) * static_cast<float>(own_scale) * static_cast<float>(code[i] - zero) +
           half_to_float(offset_d) * static_cast<float>(offset);
  }
};

DRAFTLINE_SHARED constexpr bool is_float(DType type) {
  return type == DType::F32 || type == DType::F16 || type == DType::BF16;
}

namespace blocks {

DRAFTLINE_SHARED uint16_t u16(const uint8_t* at) { return at[0] | at[1] << 8; }

// Q4_0, Q4_1, Q5_0, Q5_1: d, [offset], [32 fifth bits], 16 bytes holding values i and i + 16.
DRAFTLINE_SHARED Group read_small(const uint8_t* row, int64_t index, bool offset, bool fifth) {
  const int header = offset ? 4 : 2;
  const int nibbles = header + (fifth ? 4 : 0);
  const uint8_t* block = row + index * (nibbles + 16);
  Group group{{}, 0, u16(block), 0, {1, 1}, offset};
  if (offset) {
    group.offset_d = u16(block + 2);
  } else {
    group.zero = fifth ? 16 : 8;
  }
  for (int i = 0; i < kGroup; ++i) {
    const int high = fifth ? (block[header + i / 8] >> (i % 8)) & 1 : 0;
    group.code[i] = ((block[nibbles + i % 16] >> (i / 16 * 4)) & 15) | high << 4;
  }
  return group;
}

DRAFTLINE_SHARED Group read_q8_0(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index * 34;
  Group group{{}, 128, u16(block), 0, {1, 1}, 0};
  for (int i = 0; i < kGroup; ++i) group.code[i] = block[2 + i] ^ 0x80;
  return group;
}

// Q4_K, Q5_K: d, dmin, 12 bytes of 6-bit scales and minima, [32 bytes of fifth bits], nibbles.
DRAFTLINE_SHARED Group read_k(const uint8_t* row, int64_t index, bool fifth) {
  const uint8_t* block = row + index / 8 * (fifth ? 176 : 144);
  const int j = static_cast<int>(index % 8);
  const uint8_t* six = block + 4;
  const int scale = j < 4 ? six[j] & 63 : (six[j + 4] & 15) | (six[j - 4] >> 6) << 4;
  const int minimum = j < 4 ? six[j + 4] & 63 : (six[j + 4] >> 4) | (six[j] >> 6) << 4;
  Group group{{}, 0, u16(block), u16(block + 2), {scale, scale}, -minimum};
  const uint8_t* nibbles = block + (fifth ? 48 : 16) + j / 2 * 32;
  for (int i = 0; i < kGroup; ++i) {
    const int high = fifth ? (block[16 + i] >> j) & 1 : 0;
    group.code[i] = ((nibbles[i] >> (j % 2 * 4)) & 15) | high << 4;
  }
  return group;
}

// Q6_K: 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, d.
DRAFTLINE_SHARED Group read_q6_k(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 210;
  const int j = static_cast<int>(index % 8);
  const auto* scales = reinterpret_cast<const int8_t*>(block + 192 + 2 * j);
  Group group{{}, 32, u16(block + 208), 0, {int{scales[0]}, int{scales[1]}}, 0};
  const uint8_t* nibbles = block + j / 4 * 64 + j % 2 * 32;
  const uint8_t* pairs = block + 128 + j / 4 * 32;
  for (int i = 0; i < kGroup; ++i) {
    group.code[i] = ((nibbles[i] >> (j % 4 / 2 * 4)) & 15) | ((pairs[i] >> (j % 4 * 2)) & 3) << 4;
  }
  return group;
}

}  // namespace blocks

// Weights 32 * index to 32 * index + 31 of a row of a quantized type.
DRAFTLINE_SHARED Group read_group(DType type, const std::byte* row, int64_t index) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(row);
  switch (type) {
    case DType::Q8_0:
      return blocks::read_q8_0(bytes, index);
    case DType::Q4_K:
    case DType::Q5_K:
      return blocks::read_k(bytes, index, type == DType::Q5_K);
    case DType::Q6_K:
      return blocks::read_q6_k(bytes, index);
    default:
      return blocks::read_small(bytes, index, type == DType::Q4_1 || type == DType::Q5_1,
                                type == DType::Q5_0 || type == DType::Q5_1);
  }
}

// One value of a row of F32, F16 or BF16.
DRAFTLINE_SHARED float read_float(DType type, const std::byte* row, int64_t index) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(row);
  if (type == DType::F16) return half_to_float(blocks::u16(bytes + 2 * index));
  if (type == DType::BF16) return bfloat_to_float(blocks::u16(bytes + 2 * index));
  return float_of(blocks::u16(bytes + 4 * index) | uint32_t{blocks::u16(bytes + 4 * index + 2)}
                                                       << 16);
}

inline void dequantize_row(DType type, const std::byte* row, int64_t columns, float* out) {
  if (is_float(type)) {
    for (int64_t i = 0; i < columns; ++i) out[i] = read_float(type, row, i);
    return;
  }
  for (int64_t index = 0; index < columns / kGroup; ++index) {
    const Group group = read_group(type, row, index);
    for (int i = 0; i < kGroup; ++i) out[index * kGroup + i] = group.weight(i);
  }
}

}  // namespace draftline
