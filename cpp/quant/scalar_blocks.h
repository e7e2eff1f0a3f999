// The types that store a code for each weight. `index` counts groups along the row.
#pragma once

#include "quant/blocks.h"

namespace draftline::blocks {

// Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL: d, [offset], [32 fifth bits], 16 bytes of values i and i + 16.
DRAFTLINE_SHARED Group read_small(const uint8_t* row, int64_t index, bool offset, bool fifth) {
  const int header = offset ? 4 : 2;
  const int nibbles = header + (fifth ? 4 : 0);
  const uint8_t* block = row + index * (nibbles + 16);
  Group group{{}, 0, f16(block), 0, {1, 1}, {offset, offset}};
  if (offset) {
    group.offset_d = f16(block + 2);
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
  Group group{{}, 128, f16(block)};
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
  Group group{{}, 0, f16(block), f16(block + 2), {scale, scale}, {-minimum, -minimum}};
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
  Group group{{}, 32, f16(block + 208), 0, {int{scales[0]}, int{scales[1]}}};
  const uint8_t* nibbles = block + j / 4 * 64 + j % 2 * 32;
  const uint8_t* pairs = block + 128 + j / 4 * 32;
  for (int i = 0; i < kGroup; ++i) {
    group.code[i] = ((nibbles[i] >> (j % 4 / 2 * 4)) & 15) | ((pairs[i] >> (j % 4 * 2)) & 3) << 4;
  }
  return group;
}

// Sixty-four bytes in which each run of 32 holds four groups, from the low bits up.
DRAFTLINE_SHARED void read_bit_pairs(const uint8_t* pairs, int j, Group& group) {
  for (int i = 0; i < kGroup; ++i) group.code[i] = (pairs[j / 4 * 32 + i] >> (j % 4 * 2)) & 3;
}

// Q2_K: 16 scales under 16 minima, bit pairs, d, dmin.
DRAFTLINE_SHARED Group read_q2_k(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 84;
  const int j = static_cast<int>(index % 8);
  Group group{.d = f16(block + 80), .offset_d = f16(block + 82)};
  for (int half = 0; half < 2; ++half) {
    group.scale[half] = block[2 * j + half] & 15;
    group.offset[half] = -(block[2 * j + half] >> 4);
  }
  read_bit_pairs(block + 16, j, group);
  return group;
}

// Q3_K: 32 bytes of third bits, bit pairs, 16 scales plus 32 as nibbles and upper pairs, d.
DRAFTLINE_SHARED Group read_q3_k(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 110;
  const int j = static_cast<int>(index % 8);
  Group group{.zero = 4, .d = f16(block + 108)};
  for (int half = 0; half < 2; ++half) {
    const int k = 2 * j + half;
    const int low = (block[96 + k % 8] >> (k / 8 * 4)) & 15;
    group.scale[half] = (low | ((block[104 + k % 4] >> (k / 4 * 2)) & 3) << 4) - 32;
  }
  read_bit_pairs(block + 32, j, group);
  for (int i = 0; i < kGroup; ++i) group.code[i] |= ((block[i] >> j) & 1) << 2;
  return group;
}

// A ternary weight is d * code - d.
DRAFTLINE_SHARED Group ternary_group(float d) {
  return {.d = d, .offset_d = d, .offset = {-1, -1}};
}

// TQ2_0: bit pairs, d.
DRAFTLINE_SHARED Group read_tq2_0(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 66;
  Group group = ternary_group(f16(block + 64));
  read_bit_pairs(block, static_cast<int>(index % 8), group);
  return group;
}

// TQ1_0: runs of 32, 16 and 4 bytes, d. A byte is a fraction with five digits in base 3, or in the
// last run four, and a run gives all its first digits before its second ones.
DRAFTLINE_SHARED Group read_tq1_0(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 54;
  Group group = ternary_group(f16(block + 52));
  for (int i = 0; i < kGroup; ++i) {
    const int at = static_cast<int>(index % 8) * kGroup + i;
    const int first = at < 160 ? 0 : at < 240 ? 32 : 48;
    const int bits = at < 160 ? 5 : at < 240 ? 4 : 2;  // of the run's length
    const int within = at - 5 * first;
    uint8_t fraction = block[first + (within & ((1 << bits) - 1))];
    for (int digit = 0; digit < within >> bits; ++digit) fraction *= 3;
    group.code[i] = fraction * 3 >> 8;
  }
  return group;
}

// Each run of `Bytes` bytes gives its low nibbles, then its high ones.
template <int Bytes>
DRAFTLINE_SHARED void read_nibbles(const uint8_t* nibbles, Group& group) {
  for (int i = 0; i < kGroup / 2; ++i) {
    group.code[i / Bytes * Bytes + i] = nibbles[i] & 15;
    group.code[i / Bytes * Bytes + i + Bytes] = nibbles[i] >> 4;
  }
}

// IQ4_XS: d, eight scales plus 32 as upper pairs and nibbles, the codes' nibbles.
DRAFTLINE_SHARED Group read_iq4_xs(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 8 * 136;
  const int j = static_cast<int>(index % 8);
  const int low = static_cast<int>(u32(block + 4) >> (4 * j)) & 15;
  const int scale = (low | ((u16(block + 2) >> (2 * j)) & 3) << 4) - 32;
  Group group{.d = f16(block), .scale = {scale, scale}};
  read_nibbles<16>(block + 8 + 16 * j, group);
  return group;
}

// MXFP4: the exponent of a float, nibbles.
DRAFTLINE_SHARED Group read_mxfp4(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index * 17;
  Group group{.d = block[0] == 0 ? 0x1p-127F : float_of(uint32_t{block[0]} << 23)};
  read_nibbles<16>(block + 1, group);
  return group;
}

// NVFP4: four scales, nibbles. A scale has four bits of exponent over three of fraction, which
// makes it a whole multiple of 2^-9; its NaN counts as zero.
DRAFTLINE_SHARED Group read_nvfp4(const uint8_t* row, int64_t index) {
  const uint8_t* block = row + index / 2 * 36;
  Group group{.d = 0x1p-9F};
  for (int half = 0; half < 2; ++half) {
    const int byte = block[index % 2 * 2 + half];
    const int exponent = (byte >> 3) & 15, fraction = byte & 7;
    const int scale = exponent == 0 ? fraction : (8 + fraction) << (exponent - 1);
    group.scale[half] = byte == 0x7f ? 0 : scale;
  }
  read_nibbles<8>(block + 4 + index % 2 * 16, group);
  return group;
}

}  // namespace draftline::blocks
