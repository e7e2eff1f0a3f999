// The tile of each tensor type: how it is packed at load, and unpacked into tensor-core operands.
//
// A small unsigned code, masked out of a word, already is a half: the subnormal code * 2^-24, or
// code * 2^-20 if it sits four bits up. So two weights cost one AND and one fused multiply-add,
//   weight = code * scale + offset,
// with no integer-to-float conversion. Each output's scales are multiplied by a power of two at
// load, to bring the largest near the top of the half range, and its sum is scaled back.
//
// "Top" is a lane's output g and "bottom" its output g + 8. A quarter is 8 of its 32 inputs.
#pragma once

#include "core/blocks.h"
#include "cuda/layout.h"
#include "cuda/ptx.cuh"

namespace draftline::cuda {

// Four pairs of halves for each of a lane's two outputs.
struct Quarter {
  uint32_t top[4], bottom[4];
};

template <typename T>
__device__ __forceinline__ T& element(std::byte* base, int offset, int index) {
  return reinterpret_cast<T*>(base + offset)[index];
}

template <typename T>
__device__ __forceinline__ T element(const std::byte* base, int offset, int index) {
  return reinterpret_cast<const T*>(base + offset)[index];
}

// A lane's words. In a tile they are planes of 16 bytes per lane, then perhaps one of 8.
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

// Codes. put() takes the pth pair of an output's codes, one in each half of `two`; get() gives
// them back at bit 0 for the top output, and at bit kBottomShift for the bottom one.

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

// Scales. Each half2 is (top, bottom). store() gets the two groups, and their d and offset_d
// already multiplied to suit the codes; load() gives the scale and offset for one half of a group.

struct Affine {
  half2 scale, offset;
};

// Whole numbers below 1024, exactly: 0x6400 is 1024, where halves are 1 apart.
__device__ __forceinline__ half2 small_integers(uint32_t two, float bias) {
  return __hsub2(as_pair(two | 0x64006400), __float2half2_rn(1024 + bias));
}

// Q4_0, Q5_0, Q8_0. `zero` is the code that means 0, as the codes' own halves.
struct SymmetricScales {
  static constexpr int kBytes = 4 * kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&)[2], half2 d, half2) {
    element<half2>(at, 0, lane) = d;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int, half2 zero) {
    const auto d = element<half2>(at, 0, lane);
    return {d, __hmul2(d, __hneg2(zero))};
  }
};

// Q4_1, Q5_1
struct OffsetScales {
  static constexpr int kBytes = 8 * kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&)[2], half2 d, half2 offset) {
    element<uint2>(at, 0, lane) = {as_word(d), as_word(offset)};
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int, half2) {
    const auto both = element<uint2>(at, 0, lane);
    return {as_pair(both.x), as_pair(both.y)};
  }
};

// Q4_K, Q5_K: (d, -dmin) per output, then each lane's four 6-bit numbers in a plane of two bytes
// (the scales, under the top bits of the minima) and a plane of one (the rest of the minima).
struct SixBitScales {
  static constexpr int kWide = 8 * 8, kNarrow = kWide + 2 * kWarp, kBytes = kNarrow + kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d,
                               half2 offset) {
    if (lane % 4 == 0) element<uint2>(at, 0, lane / 4) = {as_word(d), as_word(__hneg2(offset))};
    const int top = -groups[0].offset, bottom = -groups[1].offset;
    element<uint16_t>(at, kWide, lane) =
        groups[0].scale[0] | (top >> 4) << 6 | groups[1].scale[0] << 8 | (bottom >> 4) << 14;
    element<uint8_t>(at, kNarrow, lane) = (top & 15) | (bottom & 15) << 4;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int, half2) {
    const auto d = element<uint2>(at, 0, lane / 4);
    const uint32_t wide = __byte_perm(element<uint16_t>(at, kWide, lane), 0, 0x4140);
    const uint32_t narrow = element<uint8_t>(at, kNarrow, lane) * 0x1001U;
    const uint32_t minima = (wide >> 2 & 0x00300030) | (narrow & 0x000f000f);
    return {__hmul2(as_pair(d.x), small_integers(wide & 0x003f003f, 0)),
            __hmul2(as_pair(d.y), small_integers(minima, 0))};
  }
};

// Q6_K: d per output, then each lane's four signed bytes, plus 128.
struct ByteScales {
  static constexpr int kPlane = 8 * 4, kBytes = kPlane + 4 * kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d, half2) {
    if (lane % 4 == 0) element<half2>(at, 0, lane / 4) = d;
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes |= (groups[i / 2].scale[i % 2] + 128U) << (8 * i);
    element<uint32_t>(at, kPlane, lane) = bytes;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int part,
                                                half2 zero) {
    const uint32_t two = element<uint32_t>(at, kPlane, lane) >> (8 * part) & 0x00ff00ff;
    const half2 scale = __hmul2(element<half2>(at, 0, lane / 4), small_integers(two, 128));
    return {scale, __hmul2(scale, __hneg2(zero))};
  }
};

// Where a tile's weights come from: a row as GGUF has it, or null for padding.
struct Source {
  DType type;
  const std::byte* row;
  int groups;  // in the row

  __device__ bool has(int group) const { return row && group < groups; }
};

// A format is one lane's view of one tile. For packing it has
//   magnitude(source, group)  what an output's power of two must bring into range
//   unit(bottom)              the value of a code of 1
//   pack(tile, lane, sources, group, powers)
template <DType Type, typename Codes, typename Scales, int Zero = 0>
struct Quantized {
  static constexpr int kBytes = Codes::kBytes + Scales::kBytes;
  Codes codes;
  Affine affine[2];

  __device__ static float unit(bool bottom) {
    return (bottom ? 1 << Codes::kBottomShift : 1) * 0x1p-24F;
  }

  __device__ static Group read(const Source& source, int group) {
    return source.has(group) ? read_group(Type, source.row, group) : Group{};
  }

  __device__ static float magnitude(const Source& source, int group) {
    const Group g = read(source, group);
    const float scale = half_to_float(g.d) * max(max(abs(g.scale[0]), abs(g.scale[1])), 1);
    return fmaxf(fabsf(scale), fabsf(half_to_float(g.offset_d)) * 64 * unit(true));
  }

  __device__ static void pack(std::byte* tile, int lane, const Source (&sources)[2], int group,
                              const float (&powers)[2]) {
    const Group groups[2] = {read(sources[0], group), read(sources[1], group)};
    Codes codes{};
    half d[2], offset[2];
#pragma unroll
    for (int bottom = 0; bottom < 2; ++bottom) {
      const Group& g = groups[bottom];
#pragma unroll
      for (int p = 0; p < kGroup / 2; ++p)
        codes.put(bottom, p, g.code[2 * p] | g.code[2 * p + 1] << 16);
      d[bottom] = __float2half_rn(half_to_float(g.d) * powers[bottom]);
      offset[bottom] = __float2half_rn(half_to_float(g.offset_d) * powers[bottom] * unit(bottom));
    }
    codes.store(tile, lane);
    Scales::store(tile + Codes::kBytes, lane, groups, {d[0], d[1]}, {offset[0], offset[1]});
  }

  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
    codes.load(tile, lane);
    const half2 zero = as_pair(Zero | Zero << (16 + Codes::kBottomShift));
#pragma unroll
    for (int part = 0; part < 2; ++part)
      affine[part] = Scales::load(tile + Codes::kBytes, lane, part, zero);
  }

  __device__ __forceinline__ Quarter quarter(int index) const {
    const auto [scale, offset] = affine[index / 2];
    Quarter q;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t top, bottom;
      codes.get(4 * index + i, top, bottom);
      q.top[i] = as_word(__hfma2(as_pair(top), __low2half2(scale), __low2half2(offset)));
      q.bottom[i] = as_word(__hfma2(as_pair(bottom), __high2half2(scale), __high2half2(offset)));
    }
    return q;
  }
};

// F32, F16 and BF16 all become halves. Thanks to the power of two, a BF16 weight loses bits only
// if it is under 2^-30 of its output's largest.
struct Halves : Words<32> {
  __device__ static float unit(bool) { return 1; }

  __device__ static float read(const Source& source, int group, int i) {
    return source.has(group) ? read_float(source.type, source.row, group * kGroup + i) : 0;
  }

  __device__ static float magnitude(const Source& source, int group) {
    float largest = 0;
    for (int i = 0; i < kGroup; ++i) largest = fmaxf(largest, fabsf(read(source, group, i)));
    return largest;
  }

  __device__ static void pack(std::byte* tile, int lane, const Source (&sources)[2], int group,
                              const float (&powers)[2]) {
    Halves halves;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int p = i / 2, bottom = i % 2;
      halves.word[i] =
          as_word(__floats2half2_rn(read(sources[bottom], group, 2 * p) * powers[bottom],
                                    read(sources[bottom], group, 2 * p + 1) * powers[bottom]));
    }
    halves.store(tile, lane);
  }

  __device__ __forceinline__ Quarter quarter(int index) const {
    Quarter q;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      q.top[i] = word[8 * index + 2 * i];
      q.bottom[i] = word[8 * index + 2 * i + 1];
    }
    return q;
  }
};

template <typename Format>
struct Tag {
  using type = Format;
};

// Calls visit(Tag<Format>). A new tensor type needs a line here and nothing in the kernels.
#pragma nv_exec_check_disable
template <typename Visit>
__host__ __device__ __forceinline__ auto with_format(DType type, Visit visit) {
  using enum DType;
  switch (type) {
    case Q4_0:
      return visit(Tag<Quantized<Q4_0, Codes4, SymmetricScales, 8>>{});
    case Q4_1:
      return visit(Tag<Quantized<Q4_1, Codes4, OffsetScales>>{});
    case Q4_K:
      return visit(Tag<Quantized<Q4_K, Codes4, SixBitScales>>{});
    case Q5_0:
      return visit(Tag<Quantized<Q5_0, Codes5, SymmetricScales, 16>>{});
    case Q5_1:
      return visit(Tag<Quantized<Q5_1, Codes5, OffsetScales>>{});
    case Q5_K:
      return visit(Tag<Quantized<Q5_K, Codes5, SixBitScales>>{});
    case Q6_K:
      return visit(Tag<Quantized<Q6_K, Codes6, ByteScales, 32>>{});
    case Q8_0:
      return visit(Tag<Quantized<Q8_0, Codes8, SymmetricScales, 128>>{});
    default:
      return visit(Tag<Halves>{});
  }
}

}  // namespace draftline::cuda
