// The tile format of each tensor type: how it is packed at load, and dequantized into MMA operands.
//
// A small unsigned code, masked out of a word, is already a valid fp16: the subnormal code * 2^-24,
// or code * 2^-20 if it sits four bits up. So two weights cost one AND and one fused multiply-add,
//   weight = code * scale + offset,
// with no integer-to-float conversion. At load, each output's scales are multiplied by the power of
// two that brings the largest near the top of fp16's range. The matmul's epilogue undoes it.
//
// A lane holds 32 inputs of two outputs (see layout.h). "Top" is its output g and "bottom" its
// output g + 8. A "quarter" is 8 of the 32 inputs, which is what two MMAs consume.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/gemm/codes.cuh"
#include "cuda/gemm/scales.cuh"
#include "quant/blocks.h"
#include "quant/codebooks.h"
#include "quant/folded_signs.h"

namespace draftline::cuda {

// Four pairs of fp16 weights for each of a lane's two outputs.
struct Quarter {
  uint32_t top[4], bottom[4];

  // Operand A of the quarter's first (0) or second (1) MMA.
  __device__ __forceinline__ uint4 fragment(int i) const {
    return {top[2 * i], bottom[2 * i], top[2 * i + 1], bottom[2 * i + 1]};
  }
};

// Where a tile's weights come from: a row as GGUF has it, or null for padding.
struct Source {
  DType type;
  const std::byte* row;
  int groups;  // in the row

  __device__ bool has(int group) const { return row && group < groups; }
  // In weights.cu. The step of the type's levels is part of d, and padding has a d of 0.
  __device__ Group read(int group) const;
};

__device__ inline float largest_scale(const Group& group) {
  return fabsf(group.d) * max(max(abs(group.scale[0]), abs(group.scale[1])), 1);
}

// A format is one lane's view of one tile. A matmul calls load() and quarter(). Packing calls
//   magnitude(source, group)  what an output's power of two must bring into range
//   unit(bottom)              the value of a code of 1
//   pack(tile, lane, sources, group, powers)
template <typename Codes, typename Scales, int Zero = 0>
struct Quantized {
  static constexpr int kBytes = Codes::kBytes + Scales::kBytes;
  Codes codes;
  Affine affine[2];

  __device__ static float unit(bool bottom) {
    return (bottom ? 1 << Codes::kBottomShift : 1) * kUnit<Codes>;
  }

  __device__ static float magnitude(const Source& source, int group) {
    const Group g = source.read(group);
    return fmaxf(largest_scale(g), fabsf(g.offset_d) * 64 * unit(true));
  }

  __device__ static void pack(std::byte* tile, int lane, const Source (&sources)[2], int group,
                              const float (&powers)[2]) {
    const Group groups[2] = {sources[0].read(group), sources[1].read(group)};
    Codes codes{};
    if constexpr (requires { &Codes::set_levels; }) codes.set_levels(levels_of(sources[0].type));
    half d[2], offset[2];
#pragma unroll
    for (int bottom = 0; bottom < 2; ++bottom) {
      const Group& g = groups[bottom];
#pragma unroll
      for (int p = 0; p < kGroup / 2; ++p)
        codes.put(bottom, p, g.code[2 * p] | g.code[2 * p + 1] << 16);
      d[bottom] = __float2half_rn(g.d * powers[bottom]);
      offset[bottom] = __float2half_rn(g.offset_d * powers[bottom] * unit(bottom));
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

// IQ2_XXS's codebook, with each weight's magnitude in a byte, and each entry `Copies` times in a
// row.
template <int Copies>
struct Iq2XxsGrid {
  uint2 entry[256][Copies] = {};

  constexpr Iq2XxsGrid() {
    const Codebook<256, 3> book(kIq2XxsPoints);
    const Levels levels = levels_of(DType::IQ2_XXS);
    for (int e = 0; e < 256; ++e) {
      for (int i = 0; i < 8; ++i) {
        const uint32_t magnitude =
            static_cast<uint8_t>(levels.value[book.entry[e] >> (4 * i) & 15]);
        for (uint2& copy : entry[e]) (i < 4 ? copy.x : copy.y) |= magnitude << (i % 4 * 8);
      }
    }
  }
};

template <int Copies>
alignas(128) static __device__ const Iq2XxsGrid<Copies> kIq2XxsGrid;

// The codebook as read through L1, which serves a warp's 32 scattered reads slowly.
struct GlobalCodebook {
  __device__ __forceinline__ uint2 operator[](uint32_t index) const {
    return __ldg(kIq2XxsGrid<1>.entry[index]);
  }
};

// The codebook in shared memory. Each lane of a half warp has a copy, in banks of its own.
struct SharedCodebook {
  static constexpr int kCopies = kWarp / 2;
  uint32_t own;  // the address of this lane's copy of the first entry

  __device__ __forceinline__ uint2 operator[](uint32_t index) const {
    return *static_cast<const uint2*>(
        __cvta_shared_to_generic(own + index * kCopies * uint32_t{sizeof(uint2)}));
  }
};

// IQ2_XXS: each output's indices and its word of quant/folded_signs.h, then d per output. One byte
// permutation puts two magnitudes under their signs.
template <typename Lookup = GlobalCodebook>
struct Iq2XxsFormat {
  static constexpr int kBytes = Words<4>::kBytes + 8 * 4;
  Lookup codebook;
  Words<4> words;
  half2 scale;

  __device__ static float unit(bool) { return 0x1p-24F; }

  __device__ static float magnitude(const Source& source, int group) {
    return largest_scale(source.read(group));
  }

  __device__ static void pack(std::byte* tile, int lane, const Source (&sources)[2], int group,
                              const float (&powers)[2]) {
    Words<4> words{};
    float d[2];
#pragma unroll
    for (int bottom = 0; bottom < 2; ++bottom) {
      const Source& source = sources[bottom];
      d[bottom] = source.read(group).d * powers[bottom];
      if (!source.has(group)) continue;
      const auto* own =
          reinterpret_cast<const uint8_t*>(source.row) + group / 8 * 66 + 2 + group % 8 * 8;
      words.word[2 * bottom] = blocks::u32(own);
      words.word[2 * bottom + 1] = fold_signs(blocks::u32(own + 4));
    }
    words.store(tile, lane);
    if (lane % 4 == 0)
      element<half2>(tile, Words<4>::kBytes, lane / 4) = __floats2half2_rn(d[0], d[1]);
  }

  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
    words.load(tile, lane);
    uint32_t &top = words.word[1], &bottom = words.word[3];
    uint32_t parities = __byte_perm(top, bottom, 0x5410) ^ __byte_perm(top, bottom, 0x7632);
    parities ^= parities >> 8;
    parities = (parities ^ parities >> 4) & 0x000f000f;
    top ^= parities & 15;
    bottom ^= parities >> 16;
    scale = __hmul2(element<half2>(tile, Words<4>::kBytes, lane / 4),
                    small_integers(2 * parities + 0x00010001, 0));
  }

  __device__ __forceinline__ Quarter quarter(int index) const {
    Quarter q;
    unpack(words.word[0], words.word[1], index, __low2half2(scale), q.top);
    unpack(words.word[2], words.word[3], index, __high2half2(scale), q.bottom);
    return q;
  }

  __device__ __forceinline__ void unpack(uint32_t indices, uint32_t signs, int index,
                                         half2 own_scale, uint32_t (&pairs)[4]) const {
    const uint2 magnitudes = codebook[__byte_perm(indices, 0, 0x4440 + index)];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t four_signs = signs << (7 - index - i / 2 * 4) & 0x80808080;
      const uint32_t two =
          __byte_perm(i < 2 ? magnitudes.x : magnitudes.y, four_signs, i % 2 ? 0x7362 : 0x5140);
      pairs[i] = as_word(__hmul2(as_pair(two), own_scale));
    }
  }
};

// F32, F16 and BF16 all become fp16. Thanks to the power of two, a BF16 weight loses bits only
// if it is under 2^-30 of its output's largest.
struct Fp16Format : Words<32> {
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
    Fp16Format packed;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int p = i / 2, bottom = i % 2;
      packed.word[i] =
          as_word(__floats2half2_rn(read(sources[bottom], group, 2 * p) * powers[bottom],
                                    read(sources[bottom], group, 2 * p + 1) * powers[bottom]));
    }
    packed.store(tile, lane);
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
__host__ __device__ __forceinline__ constexpr auto with_format(DType type, Visit visit) {
  using enum DType;
  switch (type) {
    case Q4_0:
      return visit(Tag<Quantized<Codes4, SymmetricScales, 8>>{});
    case Q4_1:
      return visit(Tag<Quantized<Codes4, OffsetScales>>{});
    case Q4_K:
      return visit(Tag<Quantized<Codes4, SixBitScales>>{});
    case Q5_0:
      return visit(Tag<Quantized<Codes5, SymmetricScales, 16>>{});
    case Q5_1:
      return visit(Tag<Quantized<Codes5, OffsetScales>>{});
    case Q5_K:
      return visit(Tag<Quantized<Codes5, SixBitScales>>{});
    case Q6_K:
      return visit(Tag<Quantized<Codes6, ByteScales, 32>>{});
    case Q8_0:
      return visit(Tag<Quantized<Codes8, SymmetricScales, 128>>{});
    case Q2_K:
    case TQ1_0:
    case TQ2_0:
      return visit(Tag<Quantized<Codes2, NibbleScales>>{});
    case Q3_K:
      return visit(Tag<Quantized<Codes3, TwoSignedScales, 4>>{});
    case IQ1_S:
    case IQ1_M:
    case IQ2_XS:
    case IQ2_S:
      return visit(Tag<Quantized<LevelCodes<Codes3>, TwoSignedScales, 128>>{});
    case IQ3_XXS:
    case IQ3_S:
    case IQ4_XS:
      return visit(Tag<Quantized<LevelCodes<Codes4>, OneSignedScale, 128>>{});
    case IQ4_NL:
      return visit(Tag<Quantized<LevelCodes<Codes4>, SymmetricScales, 128>>{});
    case IQ2_XXS:
      return visit(Tag<Iq2XxsFormat<>>{});
    case MXFP4:
      return visit(Tag<Quantized<FloatCodes, FloatScales<1>>>{});
    case NVFP4:
      return visit(Tag<Quantized<FloatCodes, FloatScales<2>>>{});
    default:
      return visit(Tag<Fp16Format>{});
  }
}

}  // namespace draftline::cuda
