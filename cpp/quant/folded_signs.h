// IQ2_XXS stores seven of every eight signs, and its scale in the four bits that this saves. Both
// back ends refold that word at load, so that all 32 signs cost a few operations:
//
//   Byte i holds the sign of weight 8q + i in bit q, and of weight 8q + 4 + i in bit q + 4.
//   The scale is then XORed onto the low four bits.
//
// Each eight signs have even parity, so the folded word's four parities are the scale.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace draftline {

DRAFTLINE_SHARED uint32_t sign_parities(uint32_t word) {
  word ^= word >> 16;
  word ^= word >> 8;
  return (word ^ word >> 4) & 15;
}

DRAFTLINE_SHARED uint32_t fold_signs(uint32_t stored) {
  uint32_t word = 0;
  for (int q = 0; q < 4; ++q) {
    const uint32_t seven = stored >> (7 * q) & 127;
    word |= ((seven & 15) * 0x00204081 & 0x01010101) << q;
    word |= ((seven >> 4) * 0x00204081 & 0x01010101) << (q + 4);
  }
  return (word | sign_parities(word) << 28) ^ stored >> 28;
}

DRAFTLINE_SHARED uint32_t unfold_signs(uint32_t folded) {
  const uint32_t scale = sign_parities(folded), word = folded ^ scale;
  uint32_t stored = scale << 28;
  for (int q = 0; q < 4; ++q) {
    stored |= ((word >> q & 0x01010101) * 0x10204080 >> 28) << (7 * q);
    stored |= ((word >> (q + 4) & 0x00010101) * 0x10204080 >> 28) << (7 * q + 4);
  }
  return stored;
}

}  // namespace draftline
