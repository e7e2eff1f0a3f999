// Conversions between float and the bit patterns of the two 16-bit float formats.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portable.h"

namespace draftline {

DRAFTLINE_SHARED uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

DRAFTLINE_SHARED float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

DRAFTLINE_SHARED float bfloat_to_float(uint16_t bits) { return float_of(uint32_t{bits} << 16); }

DRAFTLINE_SHARED float half_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t rest = bits & 0x7fffU;
  if (rest < 0x400) return float_of(sign | bits_of(static_cast<float>(rest) * 0x1p-24F));
  const uint32_t rebias = rest < 0x7c00 ? 127 - 15 : 255 - 31;
  return float_of(sign | ((rest << 13) + (rebias << 23)));
}

// Rounds to nearest, ties to even; too large a value becomes infinite.
DRAFTLINE_SHARED uint16_t float_to_half(float value) {
  const uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
  const uint32_t rest = bits_of(value) & 0x7fffffffU;
  uint32_t half;
  if (rest >= bits_of(65536.0F)) {
    half = rest > 0x7f800000U ? 0x7e00 : 0x7c00;
  } else if (rest < bits_of(0x1p-14F)) {
    half = bits_of(float_of(rest) + 0.5F) - bits_of(0.5F);  // floats near 0.5 are 2^-24 apart
  } else {
    half = (rest - ((127U - 15) << 23) + 0xfff + ((rest >> 13) & 1)) >> 13;
  }
  return static_cast<uint16_t>(sign | half);
}

}  // namespace draftline
