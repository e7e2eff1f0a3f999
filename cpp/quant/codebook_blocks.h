// The types that store an index into a codebook for every eight or four weights. A weight's code is
// its digit of the entry, under a bit for its sign; levels_of() gives the values.
#pragma once

#include "quant/blocks.h"
#include "quant/codebooks.h"

namespace draftline::blocks {

// A stored scale s means 2s + 1.
DRAFTLINE_SHARED Group odd_scaled(float d, uint32_t first, uint32_t second) {
  return {.d = d, .scale = {static_cast<int>(2 * first + 1), static_cast<int>(2 * second + 1)}};
}

// Seven signs, and an eighth that makes the number of negative ones even.
DRAFTLINE_SHARED uint32_t even_signs(uint32_t seven) {
  seven &= 127;
  return seven | (0x6996U >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

// Codes 8q to 8q + 7, from a digit in each nibble and a flag in each bit.
DRAFTLINE_SHARED void set_octet(Group& group, int q, uint32_t digits, uint32_t flags, int flag) {
  for (int i = 0; i < 8; ++i) {
    group.code[8 * q + i] = (digits >> (4 * i) & 15) | (flags >> i & 1) * flag;
  }
}

// IQ2_XXS: d, then for each group four indices, and four times seven signs under the scale.
DRAFTLINE_SHARED Group read_iq2_xxs(const uint8_t* row, int64_t index) {
  static constexpr Codebook<256, 3> kBook(kIq2XxsPoints);
  const uint8_t* block = row + index / 8 * 66;
  const uint8_t* indices = block + 2 + index % 8 * 8;
  const uint32_t signs = u32(indices + 4);
  Group group = odd_scaled(f16(block), signs >> 28, signs >> 28);
  for (int q = 0; q < 4; ++q) {
    set_octet(group, q, kBook.entry[indices[q]], even_signs(signs >> (7 * q)), 4);
  }
  return group;
}

// IQ2_XS: d, 32 indices of nine bits under seven signs, 16 scales.
DRAFTLINE_SHARED Group read_iq2_xs(const uint8_t* row, int64_t index) {
  static constexpr Codebook<512, 3> kBook(kIq2XsPoints);
  const uint8_t* block = row + index / 8 * 74;
  const int j = static_cast<int>(index % 8);
  Group group = odd_scaled(f16(block), block[66 + j] & 15, block[66 + j] >> 4);
  for (int q = 0; q < 4; ++q) {
    const uint32_t both = u16(block + 2 + 8 * j + 2 * q);
    set_octet(group, q, kBook.entry[both & 511], even_signs(both >> 9), 4);
  }
  return group;
}

// IQ2_S: d, 32 indices, 32 bytes of signs, the indices' upper pairs, 16 scales.
DRAFTLINE_SHARED Group read_iq2_s(const uint8_t* row, int64_t index) {
  static constexpr Codebook<1024, 3> kBook(kIq2SPoints);
  const uint8_t* block = row + index / 8 * 82;
  const int j = static_cast<int>(index % 8);
  Group group = odd_scaled(f16(block), block[74 + j] & 15, block[74 + j] >> 4);
  for (int q = 0; q < 4; ++q) {
    const int entry = block[2 + 4 * j + q] | (block[66 + j] >> (2 * q) & 3) << 8;
    set_octet(group, q, kBook.entry[entry], block[34 + 4 * j + q], 4);
  }
  return group;
}

// IQ3_XXS: d, 64 indices, and for each group four times seven signs under the scale.
DRAFTLINE_SHARED Group read_iq3_xxs(const uint8_t* row, int64_t index) {
  static constexpr Codebook<256, 8> kBook(kIq3XxsPoints);
  const uint8_t* block = row + index / 8 * 98;
  const uint8_t* indices = block + 2 + index % 8 * 8;
  const uint32_t signs = u32(block + 66 + index % 8 * 4);
  Group group = odd_scaled(f16(block), signs >> 28, signs >> 28);
  for (int q = 0; q < 4; ++q) {
    const uint32_t digits = kBook.entry[indices[2 * q]] | kBook.entry[indices[2 * q + 1]] << 16;
    set_octet(group, q, digits, ~even_signs(signs >> (7 * q)), 8);
  }
  return group;
}

// IQ3_S: d, 64 indices, their ninth bits, 32 bytes of signs, eight scales.
DRAFTLINE_SHARED Group read_iq3_s(const uint8_t* row, int64_t index) {
  static constexpr Codebook<512, 8> kBook(kIq3SPoints);
  const uint8_t* block = row + index / 8 * 110;
  const int j = static_cast<int>(index % 8);
  const uint32_t scale = u32(block + 106) >> (4 * j) & 15;
  Group group = odd_scaled(f16(block), scale, scale);
  for (int q = 0; q < 4; ++q) {
    uint32_t digits = 0;
    for (int k = 2 * q; k < 2 * q + 2; ++k) {
      digits |= kBook.entry[block[2 + 8 * j + k] | (block[66 + j] >> k & 1) << 8] << (k % 2 * 16);
    }
    set_octet(group, q, digits, ~uint32_t{block[74 + 4 * j + q]}, 8);
  }
  return group;
}

// The IQ1 types have no signs. All eight of -1, 0 or 1 are moved up or down by an eighth.
DRAFTLINE_SHARED void set_iq1_octet(Group& group, int q, uint32_t entry, bool down) {
  static constexpr Codebook<2048, 3> kBook(kIq1Points);
  set_octet(group, q, kBook.entry[entry], down ? 255 : 0, 4);
}

// IQ1_S: d, 32 indices, and for each group their upper three bits, the scale and the direction.
DRAFTLINE_SHARED Group read_iq1_s(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 50;
  const int j = static_cast<int>(index % 8);
  const uint32_t upper = u16(block + 34 + 2 * j);
  Group group = odd_scaled(f16(block), upper >> 12 & 7, upper >> 12 & 7);
  for (int q = 0; q < 4; ++q) {
    set_iq1_octet(group, q, block[2 + 4 * j + q] | (upper >> (3 * q) & 7) << 8, upper >> 15);
  }
  return group;
}

// IQ1_M: 32 indices, their upper three bits under the directions, and four times four scales of
// three bits under a nibble of d.
DRAFTLINE_SHARED Group read_iq1_m(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 56;
  const int j = static_cast<int>(index % 8);
  uint16_t d = 0;
  for (int k = 0; k < 4; ++k) d |= block[49 + 2 * k] >> 4 << (4 * k);
  const uint32_t scales = u16(block + 48 + j / 2 * 2) >> (j % 2 * 6);
  Group group = odd_scaled(half_to_float(d), scales & 7, scales >> 3 & 7);
  for (int q = 0; q < 4; ++q) {
    const uint32_t upper = u16(block + 32 + 2 * j) >> (4 * q);
    set_iq1_octet(group, q, block[4 * j + q] | (upper & 7) << 8, upper & 8);
  }
  return group;
}

}  // namespace draftline::blocks
