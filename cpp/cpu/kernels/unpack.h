// The quantized types, as a panel presents them; quant/blocks.h says what the fields mean. A type
// is made from one Block, and has
//
//   Input                 the activation block that it is multiplied with
//   kBytes                the size of a block in the file
//   codes(chunk, i)       the codes of four consecutive values, a byte each
//   scale()               the block's float scale
//
// and, where it needs them,
//
//   place(chunk, i)       where in the block that value is, if not at chunk * kChunk + i
//   run_scale(i)          the integer scale of value i of the block, as a factor
//   offset()              what is added to every weight
//   minima(four)          four groups' multiples of -offset_scale(), a byte each
//
// Kernels loop over a block's chunks and unroll each, so arithmetic on `i` costs nothing.
#pragma once

#include "cpu/kernels/quantize.h"

namespace draftline::cpu {
namespace {

constexpr int kChunk = 64;

// One vector's share of a panel's block. Fields are named by their offsets in the file's block.
struct Block {
  const std::byte* panel;
  int part;

  DRAFTLINE_INLINE const std::byte* words_at(size_t offset) const {
    return panel + kPanel * offset + part * kLanes * 4;
  }
  DRAFTLINE_INLINE Words word(size_t offset) const { return load<Words>(words_at(offset)); }
  DRAFTLINE_INLINE Floats half(size_t offset) const {
    return from_fp16(panel + kPanel * offset + part * kLanes * 2);
  }
};

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

DRAFTLINE_INLINE Words nibbles(Words word, size_t upper) {
  return word >> (4 * upper) & in_each_byte(15);
}

// Moves `count` bits of each byte from bit `from` to just above the low nibble.
DRAFTLINE_INLINE Words high_bits(Words word, size_t from, int count) {
  return (from < 4 ? word << (4 - from) : word >> (from - 4)) &
         in_each_byte(((1 << count) - 1) << 4);
}

// Sixteen products of bytes with codes up to 31 would overflow a narrow sum.
constexpr int kFiveBitRun = kNarrowSums ? 16 : 32;

// For weights that may fill a byte.
template <int kRun>
using FullByteInput =
    std::conditional_t<kNarrowSums, GainedBlock, ScaledBlock<32, kRun, kUnsignedWeights ? 128 : 0>>;

struct Q8_0 : Block {
  using Input = FullByteInput<32>;
  static constexpr int kBytes = 34;

  DRAFTLINE_INLINE Words codes(size_t, size_t i) const { return word(2 + i); }
  DRAFTLINE_INLINE Floats scale() const { return half(0); }
};

// Q4_0, Q4_1, Q5_0 and Q5_1. Packing has put the fifth bit of value i in byte i % 4, bit i / 4.
template <bool kFifth, bool kOffset>
struct Small : Block {
  using Input = ScaledBlock<32, kFifth && kOffset ? kFiveBitRun : 32, kOffset ? 0 : 8 << kFifth>;
  static constexpr int kHeader = kOffset ? 4 : 2;
  static constexpr int kNibbles = kHeader + (kFifth ? 4 : 0);
  static constexpr int kBytes = kNibbles + 16;

  DRAFTLINE_INLINE Words codes(size_t, size_t i) const {
    const Words low = nibbles(word(kNibbles + i % 16), i / 16);
    return kFifth ? low | high_bits(word(kHeader), i / 4, 1) : low;
  }
  DRAFTLINE_INLINE Floats scale() const { return half(0); }
  DRAFTLINE_INLINE Floats offset() const
    requires kOffset
  {
    return half(2);
  }
};

// Q4_K and Q5_K
template <bool kFifth>
struct WithMinima : Block {
  using Input = ScaledBlock<256, kFifth ? kFiveBitRun : 32, 0>;
  static constexpr int kNibbles = kFifth ? 48 : 16;
  static constexpr int kBytes = kNibbles + 128;

  DRAFTLINE_INLINE Words codes(size_t chunk, size_t i) const {
    const Words low = nibbles(word(kNibbles + chunk * 32 + i % 32), i / 32);
    return kFifth ? low | high_bits(word(16 + i % 32) >> (2 * chunk), i / 32, 1) : low;
  }
  DRAFTLINE_INLINE Floats scale() const { return half(0); }
  DRAFTLINE_INLINE Floats offset_scale() const { return half(2); }
  DRAFTLINE_INLINE Ints run_scale(size_t i) const {
    return byte_factor(six_bits(0, i / 128), i / 32 % 4, false);
  }
  DRAFTLINE_INLINE Words minima(size_t half) const { return six_bits(1, half); }

  DRAFTLINE_INLINE Words six_bits(int which, size_t half) const {
    const Words first = word(4 + 4 * which);
    return half == 0 ? first & in_each_byte(63) : nibbles(word(12), which) | high_bits(first, 6, 2);
  }
};

// In Q2_K and Q3_K a chunk is the four runs whose bit pairs share sixteen bytes.
DRAFTLINE_INLINE size_t place_of_pair(size_t chunk, size_t i) {
  return chunk / 2 * 128 + chunk % 2 * 16 + i / 16 * 32 + i % 16;
}

DRAFTLINE_INLINE Words bit_pairs(const Block& block, size_t offset, size_t chunk, size_t i) {
  return block.word(offset + chunk * 16 + i % 16) >> (i / 16 * 2) & in_each_byte(3);
}

struct Q2_K : Block {
  using Input = ScaledBlock<256, 16, 0, 16>;
  static constexpr int kBytes = 84;

  DRAFTLINE_INLINE static size_t place(size_t chunk, size_t i) { return place_of_pair(chunk, i); }
  DRAFTLINE_INLINE Words codes(size_t chunk, size_t i) const {
    return bit_pairs(*this, 16, chunk, i);
  }
  DRAFTLINE_INLINE Floats scale() const { return half(80); }
  DRAFTLINE_INLINE Floats offset_scale() const { return half(82); }
  DRAFTLINE_INLINE Ints run_scale(size_t i) const {
    return byte_factor(nibbles(word(i / 64 * 4), 0), i / 16 % 4, false);
  }
  DRAFTLINE_INLINE Words minima(size_t four) const { return nibbles(word(4 * four), 1); }
};

struct Q3_K : Block {
  using Input = ScaledBlock<256, 16, 4>;
  static constexpr int kBytes = 110;

  DRAFTLINE_INLINE static size_t place(size_t chunk, size_t i) { return place_of_pair(chunk, i); }
  DRAFTLINE_INLINE Words codes(size_t chunk, size_t i) const {
    const Words thirds = word(chunk % 2 * 16 + i % 16) >> (chunk / 2 * 4);
    return bit_pairs(*this, 32, chunk, i) |
           ((i < 48 ? thirds << (2 - i / 16) : thirds >> 1) & in_each_byte(4));
  }
  DRAFTLINE_INLINE Floats scale() const { return half(108); }
  DRAFTLINE_INLINE Ints run_scale(size_t i) const {
    const size_t four = i / 64;
    const Words six =
        nibbles(word(96 + four % 2 * 4), four / 2) | high_bits(word(104), 2 * four, 2);
    return byte_factor((six + in_each_byte(96)) ^ in_each_byte(128), i / 16 % 4, true);  // minus 32
  }
};

// A chunk is the two groups whose nibbles share bytes.
struct Q6_K : Block {
  using Input = ScaledBlock<256, 16, 32>;
  static constexpr int kBytes = 210;

  DRAFTLINE_INLINE static size_t place(size_t chunk, size_t i) {
    return chunk / 2 * 128 + chunk % 2 * 32 + i / 32 * 64 + i % 32;
  }
  DRAFTLINE_INLINE Words codes(size_t chunk, size_t i) const {
    return nibbles(word(chunk * 32 + i % 32), i / 32) |
           high_bits(word(128 + chunk / 2 * 32 + i % 32) >> (chunk % 2 * 2), i / 32 * 4, 2);
  }
  DRAFTLINE_INLINE Floats scale() const { return half(208); }
  DRAFTLINE_INLINE Ints run_scale(size_t i) const {
    return byte_factor(word(192 + i / 64 * 4), i / 16 % 4, true);
  }
};

}  // namespace
}  // namespace draftline::cpu
