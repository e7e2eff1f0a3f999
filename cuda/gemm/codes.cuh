// The layouts of a lane's 64 quantized codes (32 for each of two outputs) in a weight tile.
// formats.cuh explains "top", "bottom" and "quarter".
#pragma once

#include <cstddef>
#include <type_traits>

#include "cuda/common/ptx.cuh"
#include "quant/blocks.h"

namespace draftline::cuda {

template <typename T>
__device__ __forceinline__ T& element(std::byte* base, int offset, int index) {
  return reinterpret_cast<T*>(base + offset)[index];
}

template <typename T>
__device__ __forceinline__ T element(const std::byte* base, int offset, int index) {
  return reinterpret_cast<const T*>(base + offset)[index];
}

// A lane's 32-bit words. A tile stores them as arrays of [lane] uint4, then at most one of uint2.
template <int Count>
struct Words {
  static constexpr int kBytes = Count * 4 * kWarp;
  uint32_t word[Count];

  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
#pragma unroll
    for (int i = 0; i + 4 <= Count; i += 4) {
      const auto four = element<uint4>(tile, i * 4 * kWarp, lane);
      word[i] = four.x, word[i + 1] = four.y, word[i + 2] = four.z, word[i + 3] = four.w;
    }
    if constexpr (Count % 4 != 0) {
      const auto two = element<uint2>(tile, (Count - 2) * 4 * kWarp, lane);
      word[Count - 2] = two.x, word[Count - 1] = two.y;
    }
  }

  __device__ void store(std::byte* tile, int lane) const {
#pragma unroll
    for (int i = 0; i + 4 <= Count; i += 4) {
      element<uint4>(tile, i * 4 * kWarp, lane) = {word[i], word[i + 1], word[i + 2], word[i + 3]};
    }
    if constexpr (Count % 4 != 0) {
      element<uint2>(tile, (Count - 2) * 4 * kWarp, lane) = {word[Count - 2], word[Count - 1]};
    }
  }
};

// The bits of `set` where the mask is, and of `clear` elsewhere.
__device__ __forceinline__ uint32_t blend(uint32_t clear, uint32_t set, uint32_t mask) {
  return (clear & ~mask) | (set & mask);
}

// Each CodesN holds N-bit codes. put() stores pair p of an output's 16 pairs, given as the two
// 16-bit fields of `two`. get() returns pair p of both outputs as fp16 bit patterns: the top
// output's codes start at bit 0 of each field, and the bottom output's at bit kBottomShift.

// The fp16 value of a code of 1 at bit 0.
template <typename Codes>
inline constexpr float kUnit = 0x1p-24F;

struct Codes2 : Words<4> {
  static constexpr int kBottomShift = 4;

  __device__ static constexpr int first_bit(int p) { return p % 2 * 8 + p % 4 / 2 * 2; }
  __device__ void put(bool bottom, int p, uint32_t two) {
    word[p / 4] |= two << (first_bit(p) + bottom * 4);
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    const uint32_t bits = word[p / 4] >> first_bit(p);
    top = bits & 0x00030003;
    bottom = bits & 0x00300030;
  }
};

// As Codes4, but every fourth word is kept in the nibbles' spare bits of the three before it.
struct Codes3 : Words<6> {
  static constexpr int kBottomShift = 4;

  __device__ void put(bool bottom, int p, uint32_t two) {
    const int first = p / 8 * 3, k = p / 2 % 4;
    two <<= p % 2 * 8 + bottom * 4;
    if (k < 3) {
      word[first + k] |= two;
      return;
    }
#pragma unroll
    for (int bit = 0; bit < 3; ++bit) word[first + bit] |= (two >> bit & 0x11111111) << 3;
  }
  // Word `index` of the eight. The nibbles' top bits mean nothing.
  __device__ __forceinline__ uint32_t nibbles(int index) const {
    const int first = index / 4 * 3;
    if (index % 4 < 3) return word[first + index % 4];
    const uint32_t two = blend(word[first] >> 3, word[first + 1] >> 2, 0x22222222);
    return blend(two, word[first + 2] >> 1, 0x44444444);
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    const uint32_t bits = nibbles(p / 2) >> (p % 2 * 8);
    top = bits & 0x00070007;
    bottom = bits & 0x00700070;
  }
};

struct Codes4 : Words<8> {
  static constexpr int kBottomShift = 4;

  __device__ void put(bool bottom, int p, uint32_t two) {
    word[p / 2] |= two << (p % 2 * 8 + bottom * 4);
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    const uint32_t nibbles = word[p / 2] >> (p % 2 * 8);
    top = nibbles & 0x000f000f;
    bottom = nibbles & 0x00f000f0;
  }
};

struct Codes5 : Words<10> {
  static constexpr int kBottomShift = 4;

  __device__ static constexpr int fifth_bit(int p) { return p % 4 + p % 8 / 4 * 8; }
  __device__ void put(bool bottom, int p, uint32_t two) {
    word[p / 2] |= (two & 0x000f000f) << (p % 2 * 8 + bottom * 4);
    word[8 + p / 8] |= (two >> 4 & 0x00010001) << (fifth_bit(p) + bottom * 4);
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    const uint32_t nibbles = word[p / 2] >> (p % 2 * 8);
    const uint32_t fifths = __funnelshift_r(word[8 + p / 8], word[8 + p / 8], fifth_bit(p) + 28);
    top = (nibbles & 0x000f000f) | (fifths & 0x00100010);
    bottom = (nibbles & 0x00f000f0) | (fifths & 0x01000100);
  }
};

// A quarter's eight pairs fill three words. Each half word holds one code in bits 0-5, one in bits
// 10-15, and in bits 6-9 pieces of the last two bottom codes.
struct Codes6 : Words<12> {
  static constexpr int kBottomShift = 4;

  __device__ void put(bool bottom, int p, uint32_t two) {
    const int first = p / 4 * 3, i = p % 4;
    if (!bottom) {
      word[first + i % 3] |= two << (i / 3 * 10);
    } else if (i < 2) {
      word[first + i + 1] |= two << 10;
    } else {
      word[first + (i - 2) * 2] |= (two & 0x003c003c) << 4;
      word[first + 1] |= (two & 0x00030003) << (2 + 2 * i);
    }
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    const int first = p / 4 * 3, i = p % 4;
    top = word[first + i % 3] >> (i / 3 * 10) & 0x003f003f;
    if (i < 2) {
      bottom = word[first + i + 1] >> 6 & 0x03f003f0;
    } else {
      bottom =
          (word[first + (i - 2) * 2] & 0x03c003c0) | (word[first + 1] >> (2 * i - 2) & 0x00300030);
    }
  }
};

struct Codes8 : Words<16> {
  static constexpr int kBottomShift = 0;

  __device__ void put(bool bottom, int p, uint32_t two) { word[p] |= two << (bottom * 8); }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    top = word[p] & 0x00ff00ff;
    bottom = __byte_perm(word[p], 0, 0x4341);
  }
};

// Codes that index a lookup table of levels, which follows them in the tile. One prmt looks up four
// nibbles. The four levels, plus 128, are then unpacked as in Codes8.
template <typename Nibbles>
struct LevelCodes {
  static constexpr int kBytes = Nibbles::kBytes + sizeof(uint4);
  static constexpr int kBottomShift = 0;
  static constexpr bool kSixteen = std::is_same_v<Nibbles, Codes4>;
  Nibbles codes;
  uint4 table;

  // Of sixteen levels, none of the first eight may be positive nor any of the rest negative.
  __device__ void set_levels(const Levels& levels) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t byte = kSixteen ? abs(levels.value[i]) : levels.value[i] + 128;
      words[i / 4] |= byte << (i % 4 * 8);
    }
    table = {words[0], words[1], words[2], words[3]};
  }
  __device__ void put(bool bottom, int p, uint32_t two) {
    codes.put(bottom, p / 2 * 2, (two & 0xffff) << (p % 2 * 16));
    codes.put(bottom, p / 2 * 2 + 1, two >> 16 << (p % 2 * 16));
  }
  __device__ void store(std::byte* tile, int lane) const {
    codes.store(tile, lane);
    if (lane == 0) element<uint4>(tile, Nibbles::kBytes, 0) = table;
  }

  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
    codes.load(tile, lane);
    table = element<uint4>(tile, Nibbles::kBytes, 0);
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    uint32_t bytes;
    if constexpr (kSixteen) {
      // Magnitudes are below 128, so the half of the table that a code is not in yields zero.
      const uint32_t selectors = codes.word[p / 2] >> (p % 2 * 16);
      bytes = 0x80808080 - prmt(table.x, table.y, selectors) +
              prmt(table.z, table.w, selectors ^ 0x8888);
    } else {
      bytes = prmt(table.x, table.y, (codes.nibbles(p / 2) & 0x77777777) >> (p % 2 * 16));
    }
    top = bytes & 0x00ff00ff;
    bottom = __byte_perm(bytes, 0, 0x4341);
  }
};

// FP4 (E2M1) codes. With its sign at bit 15 and the rest at bits 11-9, a code is a valid fp16. Each
// 16-bit field holds four, with signs at bits 15, 12, 14 and 13, and the rest from bits 9, 6, 3 and
// 0 up.
struct FloatCodes : Words<8> {
  static constexpr int kBottomShift = 0;

  __device__ static constexpr int sign_shift(int slot) {
    return slot == 1 ? 3 : slot / 2 + slot / 3;
  }
  __device__ void put(bool bottom, int p, uint32_t two) {
    const int slot = p % 2 * 2 + bottom;
    word[p / 2] |= (two & 0x00080008) << (12 - sign_shift(slot)) | (two & 0x00070007)
                                                                       << (9 - 3 * slot);
  }
  __device__ __forceinline__ uint32_t pair(int index, int slot) const {
    constexpr uint32_t kSigns = 0x80008000, kRest = 0x0e000e00;
    if (slot < 2) return word[index] << (3 * slot) & (kSigns | kRest);
    // One multiplication makes both shifts. What else it moves stays below bit 9.
    const uint32_t own = word[index] & (kSigns >> sign_shift(slot) | kRest >> (3 * slot));
    return own * (1U << sign_shift(slot) | 1U << (3 * slot)) & (kSigns | kRest);
  }
  __device__ __forceinline__ void get(int p, uint32_t& top, uint32_t& bottom) const {
    top = pair(p / 2, p % 2 * 2);
    bottom = pair(p / 2, p % 2 * 2 + 1);
  }
};

template <>
inline constexpr float kUnit<FloatCodes> = 0x1p-15F;

}  // namespace draftline::cuda
