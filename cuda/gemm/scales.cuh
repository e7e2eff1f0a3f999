// The layouts of a weight tile's scales, which follow its codes. formats.cuh explains "top" and
// "bottom"; d and dmin are the block scales of the GGUF type.
#pragma once

#include "cuda/gemm/codes.cuh"

namespace draftline::cuda {

// Each half2 here is (top, bottom). store() gets a lane's two groups, with d and offset_d already
// multiplied by the outputs' powers of two. load() gives the scale and offset of the group's first
// (part 0) or last (part 1) 16 weights.

struct Affine {
  half2 scale, offset;
};

// Converts two integers below 1024 to fp16 and subtracts `bias`. 0x6400 is 1024 in fp16, where
// neighbouring values are 1 apart.
__device__ __forceinline__ half2 small_integers(uint32_t two, float bias) {
  return __hsub2(as_pair(two | 0x64006400), __float2half2_rn(1024 + bias));
}

// `zero` is the zero point, as the fp16 bit pattern of its code.
__device__ __forceinline__ Affine with_zero_point(half2 zero, half2 scale) {
  return {scale, __hmul2(scale, __hneg2(zero))};
}

__device__ __forceinline__ uint32_t scale_pair(const Group (&groups)[2], int part, int bias) {
  return (groups[0].scale[part] + bias) | (groups[1].scale[part] + bias) << 16;
}

__device__ __forceinline__ uint32_t minimum_pair(const Group (&groups)[2], int part) {
  return -groups[0].offset[part] | -groups[1].offset[part] << 16;
}

// Packs a pair's low nibbles into a byte. Multiplying by kSpreadNibbles puts them back in place.
__device__ __forceinline__ uint32_t pack_nibbles(uint32_t two) {
  return (two & 15) | (two >> 12 & 0xf0);
}
inline constexpr uint32_t kSpreadNibbles = 0x1001;

// Two pairs of 6-bit numbers for each lane, in a plane of two bytes (the first pair, under the top
// bits of the second) and a plane of one (the rest).
struct SixBitPairs {
  static constexpr int kNarrow = 2 * kWarp, kBytes = kNarrow + kWarp;

  __device__ static void store(std::byte* at, int lane, uint32_t first, uint32_t second) {
    element<uint16_t>(at, 0, lane) = __byte_perm(first | (second & 0x00300030) << 2, 0, 0x4420);
    element<uint8_t>(at, kNarrow, lane) = pack_nibbles(second);
  }
  __device__ __forceinline__ static uint32_t load(const std::byte* at, int lane, int which) {
    const uint32_t wide = __byte_perm(element<uint16_t>(at, 0, lane), 0, 0x4140);
    if (which == 0) return wide & 0x003f003f;
    const uint32_t narrow = element<uint8_t>(at, kNarrow, lane) * kSpreadNibbles;
    return (wide >> 2 & 0x00300030) | (narrow & 0x000f000f);
  }
};

// Q4_0, Q5_0, Q8_0, IQ4_NL
struct SymmetricScales {
  static constexpr int kBytes = 4 * kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&)[2], half2 d, half2) {
    element<half2>(at, 0, lane) = d;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int, half2 zero) {
    return with_zero_point(zero, element<half2>(at, 0, lane));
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

// Q4_K, Q5_K: (d, -dmin) per output, then the scales and the minima.
struct SixBitScales {
  static constexpr int kPlane = 8 * 8, kBytes = kPlane + SixBitPairs::kBytes;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d,
                               half2 offset) {
    if (lane % 4 == 0) element<uint2>(at, 0, lane / 4) = {as_word(d), as_word(__hneg2(offset))};
    SixBitPairs::store(at + kPlane, lane, scale_pair(groups, 0, 0), minimum_pair(groups, 0));
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int, half2) {
    const auto d = element<uint2>(at, 0, lane / 4);
    return {__hmul2(as_pair(d.x), small_integers(SixBitPairs::load(at + kPlane, lane, 0), 0)),
            __hmul2(as_pair(d.y), small_integers(SixBitPairs::load(at + kPlane, lane, 1), 0))};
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
    return with_zero_point(zero,
                           __hmul2(element<half2>(at, 0, lane / 4), small_integers(two, 128)));
  }
};

// Q2_K: (d, -dmin) per output, then for each lane and output two scales under two minima.
struct NibbleScales {
  static constexpr int kPlane = 8 * 8, kBytes = kPlane + 4 * kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d,
                               half2 offset) {
    if (lane % 4 == 0) element<uint2>(at, 0, lane / 4) = {as_word(d), as_word(__hneg2(offset))};
    uint32_t nibbles = 0;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      nibbles |= (scale_pair(groups, part, 0) | minimum_pair(groups, part) << 8) << (4 * part);
    }
    element<uint32_t>(at, kPlane, lane) = nibbles;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int part, half2) {
    const auto d = element<uint2>(at, 0, lane / 4);
    const uint32_t nibbles = element<uint32_t>(at, kPlane, lane) >> (4 * part);
    return {__hmul2(as_pair(d.x), small_integers(nibbles & 0x000f000f, 0)),
            __hmul2(as_pair(d.y), small_integers(nibbles >> 8 & 0x000f000f, 0))};
  }
};

// Q3_K: d per output, then the scales plus 32.
struct TwoSignedScales {
  static constexpr int kPlane = 8 * 4, kBytes = kPlane + SixBitPairs::kBytes;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d, half2) {
    if (lane % 4 == 0) element<half2>(at, 0, lane / 4) = d;
    SixBitPairs::store(at + kPlane, lane, scale_pair(groups, 0, 32), scale_pair(groups, 1, 32));
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int part,
                                                half2 zero) {
    const uint32_t two = SixBitPairs::load(at + kPlane, lane, part);
    return with_zero_point(zero, __hmul2(element<half2>(at, 0, lane / 4), small_integers(two, 32)));
  }
};

// IQ4_XS: d per output, then the scales plus 32: a byte of low nibbles for each lane, and a byte of
// upper bit pairs for every two lanes.
struct OneSignedScale {
  static constexpr int kLow = 8 * 4, kHigh = kLow + kWarp, kBytes = kHigh + kWarp / 2;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d, half2) {
    if (lane % 4 == 0) element<half2>(at, 0, lane / 4) = d;
    const uint32_t two = scale_pair(groups, 0, 32);
    element<uint8_t>(at, kLow, lane) = pack_nibbles(two);
    const uint32_t high = pack_nibbles(two >> 4);
    const uint32_t neighbour = __shfl_xor_sync(kAllLanes, high, 1);
    if (lane % 2 == 0) element<uint8_t>(at, kHigh, lane / 2) = high | neighbour << 2;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int, half2 zero) {
    const uint32_t low = element<uint8_t>(at, kLow, lane) * kSpreadNibbles;
    const uint32_t high =
        element<uint8_t>(at, kHigh, lane / 2) * (kSpreadNibbles << (4 - lane % 2 * 2));
    const half2 scale = small_integers((low & 0x000f000f) | (high & 0x00300030), 32);
    return with_zero_point(zero, __hmul2(element<half2>(at, 0, lane / 4), scale));
  }
};

// MXFP4 and NVFP4, with one and two scales to a group. Each is stored as bits 14-7 of an fp16,
// which loses only MXFP4 groups under 2^-31 of their output's largest.
template <int Parts>
struct FloatScales {
  using Bytes = std::conditional_t<Parts == 1, uint16_t, uint32_t>;
  static constexpr int kBytes = sizeof(Bytes) * kWarp;

  __device__ static void store(std::byte* at, int lane, const Group (&groups)[2], half2 d, half2) {
    const float2 units = __half22float2(d);
    uint32_t bytes = 0;
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const uint32_t two = as_word(
          __floats2half2_rn(units.x * groups[0].scale[part], units.y * groups[1].scale[part]));
      bytes |= __byte_perm(two >> 7, 0, 0x4420) << (16 * part);
    }
    element<Bytes>(at, 0, lane) = bytes;
  }
  __device__ __forceinline__ static Affine load(const std::byte* at, int lane, int part, half2) {
    const uint32_t two =
        __byte_perm(element<Bytes>(at, 0, lane), 0, part % Parts ? 0x4342 : 0x4140);
    return {as_pair(two << 7), as_pair(0)};
  }
};

}  // namespace draftline::cuda
