// The quantized types whose codes index a lookup table of values, or levels. A byte shuffle turns
// codes into 8-bit weights, which are multiplied as Q8_0's are, a group at a time. A type is made
// from a LevelBlock, and has
//
//   Input, kBytes         as in unpack.h
//   kValues               the weights in a block
//   indices(i)            the codes of four consecutive values of the group, a byte each
//   scale()               the group's float scale, or else
//   half_scale(half)      that of one half of it
#pragma once

#include "cpu/kernels/unpack.h"

namespace draftline::cpu {
namespace {

// One group of a Block.
struct LevelBlock : Block {
  size_t group;

  // `count` bits of each word, from bit `from`.
  DRAFTLINE_INLINE static Words field(Words words, size_t from, int count) {
    return words >> from & ((1U << count) - 1);
  }
  DRAFTLINE_INLINE static Floats six_bit_scale(Words low, Words high) {
    return to_floats(Ints(low | high << 4) - 32);
  }
};

// The levels as look_up() and dot_bytes() want them.
DRAFTLINE_INLINE Words level_table(const Levels& levels) {
  Words table;
  DRAFTLINE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) table[lane] = quad_of(levels.value, lane % 4);
  return table ^ in_each_byte(kUnsignedWeights ? 128 : 0);
}

struct IQ4_NL : LevelBlock {
  using Input = FullByteInput<32>;
  static constexpr int kValues = 32, kBytes = 18;

  DRAFTLINE_INLINE Words indices(size_t i) const { return nibbles(word(2 + i % 16), i / 16); }
  DRAFTLINE_INLINE Floats scale() const { return half(0); }
};

struct IQ4_XS : LevelBlock {
  using Input = FullByteInput<32>;
  static constexpr int kValues = 256, kBytes = 136;

  DRAFTLINE_INLINE Words indices(size_t i) const {
    return nibbles(word(8 + 16 * group + i % 16), i / 16);
  }
  DRAFTLINE_INLINE Floats scale() const {
    const auto upper = Words(from_bf16(panel + kPanel * 2 + part * kLanes * 2));
    return half(0) * six_bit_scale(field(word(4), 4 * group, 4), field(upper, 16 + 2 * group, 2));
  }
};

// The smallest exponent gives 0 rather than 2^-127.
struct MXFP4 : LevelBlock {
  using Input = FullByteInput<32>;
  static constexpr int kValues = 32, kBytes = 17;

  DRAFTLINE_INLINE Words indices(size_t i) const { return nibbles(word(1 + i % 16), i / 16); }
  DRAFTLINE_INLINE Floats scale() const { return Floats(from_bytes(panel + part * kLanes) << 23); }
};

struct NVFP4 : LevelBlock {
  using Input = FullByteInput<16>;
  static constexpr int kValues = 64, kBytes = 36;

  DRAFTLINE_INLINE Words indices(size_t i) const {
    return nibbles(word(4 + 16 * group + i / 16 * 8 + i % 8), i / 8 % 2);
  }
  DRAFTLINE_INLINE Floats half_scale(size_t half) const {
    const auto byte = Ints(field(word(0), 16 * group + 8 * half, 8));
    const Ints bits = (byte == 0x7f ? Ints{} : byte) & 0x7f;
    return bits < 8 ? to_floats(bits) * 0x1p-9F : Floats((bits << 20) + ((127 - 7) << 23));
  }
};

// Q3_K's block, for the types that are stored as it.
struct ThreeBitLevels : LevelBlock {
  using Input = FullByteInput<16>;
  static constexpr int kValues = 256, kBytes = 110;

  DRAFTLINE_INLINE Words indices(size_t i) const {
    return (word(32 + group / 4 * 32 + i) >> (group % 4 * 2) & in_each_byte(3)) |
           (word(i) >> group & in_each_byte(1)) << 2;
  }
  DRAFTLINE_INLINE Floats half_scale(size_t which) const {
    const size_t k = 2 * group + which, byte = k % 4 * 8;
    return half(108) * six_bit_scale(field(word(96 + k % 8 / 4 * 4), byte + k / 8 * 4, 4),
                                     field(word(104), byte + k / 4 * 2, 2));
  }
};

// Byte i of an entry has digit i under digit i + 4, to match the signs of quant/folded_signs.h.
alignas(kCacheLine) constexpr auto kIq2XxsBook = [] {
  Codebook<256, 3> book(kIq2XxsPoints);
  for (uint32_t& entry : book.entry) {
    const uint32_t digits = std::exchange(entry, 0);
    for (int i = 0; i < 8; ++i) entry |= (digits >> (4 * i) & 15) << (i % 4 * 8 + i / 4 * 4);
  }
  return book;
}();

struct IQ2_XXS : LevelBlock {
  using Input = FullByteInput<32>;
  static constexpr int kValues = 256, kBytes = 66;

  DRAFTLINE_INLINE Words indices(size_t i) const {
    const int q = static_cast<int>(i / 8);
    const Words digits = gather(kIq2XxsBook.entry, words_at(2 + 8 * group), q);
    const Words signs = word(6 + 8 * group) ^ parities();
    return nibbles(digits | ((q < 3 ? signs << (2 - q) : signs >> 1) & 0x44444444), i / 4 % 2);
  }
  DRAFTLINE_INLINE Floats scale() const { return half(0) * to_floats(Ints(parities() * 2 + 1)); }

  DRAFTLINE_INLINE Words parities() const {
    Words folded = word(6 + 8 * group);
    folded ^= folded >> 16;
    folded ^= folded >> 8;
    return (folded ^ folded >> 4) & 15;
  }
};

}  // namespace
}  // namespace draftline::cpu
