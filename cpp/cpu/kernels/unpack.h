// The quantized types, as a panel presents them. core/blocks.h says what the fields mean.
//
//   Input                      the activation block that it is multiplied with
//   kBytes                     the size of a block in the file
//   codes(block, half, i)      the codes of four values from 128 * half + i, a byte each
//   scale(block)               the block's float scale
//   run_scale(block, half, i)  optional: the integer scale of the run that starts there
//   offset(block)              optional: what is added to every weight
//   minima(block, half)        optional: four groups' multiples of -offset_scale(block), a byte
//   each
//
// `i` is a constant once loops are unrolled, so the arithmetic on it costs nothing.
#pragma once

#include "cpu/kernels/quantize.h"

namespace draftline::cpu {
namespace {

// One vector's share of a panel's block. Fields are named by their offsets in the file's block.
struct Block {
  const std::byte* panel;
  int part;

  DRAFTLINE_INLINE Words word(int offset) const {
    return load<Words>(panel + kPanel * offset + part * kLanes * 4);
  }
  DRAFTLINE_INLINE Floats half(int offset) const {
    return from_halves(panel + kPanel * offset + part * kLanes * 2);
  }
};

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

DRAFTLINE_INLINE Words nibbles(Words word, int upper) {
  return word >> (4 * upper) & in_each_byte(15);
}

// Moves `count` bits of each byte from bit `from` to just above the low nibble.
DRAFTLINE_INLINE Words high_bits(Words word, int from, int count) {
  const uint32_t mask = in_each_byte(((1 << count) - 1) << 4);
  if (!__builtin_constant_p(from)) return word >> from << 4 & mask;
  return (from < 4 ? word << (4 - from) : word >> (from - 4)) & mask;
}

// Sixteen products of bytes with codes up to 31 would overflow a narrow sum.
constexpr int kFiveBitRun = kNarrowSums ? 16 : 32;

struct Q8_0 {
  using Input =
      std::conditional_t<kNarrowSums, GainedBlock, ScaledBlock<32, 32, kUnsignedWeights ? 128 : 0>>;
  static constexpr int kBytes = 34;
  DRAFTLINE_INLINE static Words codes(Block block, int, int i) { return block.word(2 + i); }
  DRAFTLINE_INLINE static Floats scale(Block block) { return block.half(0); }
};

// Q4_0, Q4_1, Q5_0 and Q5_1. Packing has put the fifth bit of value i in byte i % 4, bit i / 4.
template <bool kFifth, bool kOffset>
struct Small {
  using Input = ScaledBlock<32, kFifth && kOffset ? kFiveBitRun : 32, kOffset ? 0 : 8 << kFifth>;
  static constexpr int kHeader = kOffset ? 4 : 2;
  static constexpr int kNibbles = kHeader + (kFifth ? 4 : 0);
  static constexpr int kBytes = kNibbles + 16;

  DRAFTLINE_INLINE static Words codes(Block block, int, int i) {
    const Words low = nibbles(block.word(kNibbles + i % 16), i / 16);
    return kFifth ? low | high_bits(block.word(kHeader), i / 4, 1) : low;
  }
  DRAFTLINE_INLINE static Floats scale(Block block) { return block.half(0); }
  DRAFTLINE_INLINE static Floats offset(Block block)
    requires kOffset
  {
    return block.half(2);
  }
};

// Q4_K and Q5_K
template <bool kFifth>
struct WithMinima {
  using Input = ScaledBlock<256, kFifth ? kFiveBitRun : 32, 0>;
  static constexpr int kNibbles = kFifth ? 48 : 16;
  static constexpr int kBytes = kNibbles + 128;

  DRAFTLINE_INLINE static Words codes(Block block, int half, int i) {
    const Words low = nibbles(block.word(kNibbles + half * 64 + i / 64 * 32 + i % 32), i / 32 % 2);
    return kFifth ? low | high_bits(block.word(16 + i % 32), half * 4 + i / 32, 1) : low;
  }
  DRAFTLINE_INLINE static Floats scale(Block block) { return block.half(0); }
  DRAFTLINE_INLINE static Floats offset_scale(Block block) { return block.half(2); }
  DRAFTLINE_INLINE static Ints run_scale(Block block, int half, int i) {
    return Ints(six_bits(block, half, 0) >> (i / 32 * 8) & 63);
  }
  DRAFTLINE_INLINE static Words minima(Block block, int half) { return six_bits(block, half, 1); }

 private:
  DRAFTLINE_INLINE static Words six_bits(Block block, int half, int which) {
    const Words first = block.word(4 + 4 * which);
    if (half == 0) return first & in_each_byte(63);
    return nibbles(block.word(12), which) | high_bits(first, 6, 2);
  }
};

struct Q6_K {
  using Input = ScaledBlock<256, 16, 32>;
  static constexpr int kBytes = 210;

  DRAFTLINE_INLINE static Words codes(Block block, int half, int i) {
    return nibbles(block.word(half * 64 + i % 64), i / 64) |
           high_bits(block.word(128 + half * 32 + i % 32), i / 32 * 2, 2);
  }
  DRAFTLINE_INLINE static Floats scale(Block block) { return block.half(208); }
  DRAFTLINE_INLINE static Ints run_scale(Block block, int half, int i) {
    return Ints(block.word(192 + half * 8 + i / 64 * 4) << (24 - i / 16 % 4 * 8)) >> 24;
  }
};

}  // namespace
}  // namespace draftline::cpu
