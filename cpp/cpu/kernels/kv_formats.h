// The number formats of the KV cache: fp16, and 8-bit codes after a Hadamard rotation.
#pragma once

#include "cpu/kernels/quantize.h"

namespace draftline::cpu {
namespace {

constexpr float kFp16Limit = 65520;  // rounds to infinity

inline bool to_fp16(const float* x, int width, uint16_t* out) {
  for (int i = 0; i < width; i += kLanes) store_fp16(out + i, load<Floats>(x + i));
  return largest_magnitude(x, width) < kFp16Limit;
}

// The butterflies between the lanes of one vector, from a distance of kStride up.
template <int kStride = 1>
DRAFTLINE_INLINE Floats butterflies(Floats x) {
  if constexpr (kStride == kLanes) {
    return x;
  } else {
    const Floats partner = exchange<kStride>(x, std::make_integer_sequence<int, kLanes>());
    return butterflies<2 * kStride>(partner + ((lane_numbers() & kStride) == 0 ? x : -x));
  }
}

inline void hadamard(const float* x, int width, float* out) {
  const int block = hadamard_block(width);
  const float unit = 1 / std::sqrt(static_cast<float>(block));
  for (int i = 0; i < width; i += kLanes) store(out + i, butterflies(load<Floats>(x + i) * unit));
  for (int stride = kLanes; stride < block; stride *= 2) {
    for (int i = 0; i < width; i += kLanes) {
      if (i & stride) continue;
      const auto low = load<Floats>(out + i), high = load<Floats>(out + i + stride);
      store(out + i, low + high);
      store(out + i + stride, low - high);
    }
  }
}

inline bool to_q8(const float* x, int width, int8_t* codes, uint16_t* scale) {
  if (!(largest_magnitude(x, width) < kFp16Limit)) return false;
  alignas(kCacheLine) float rotated[kMaxHeadSize];
  hadamard(x, width, rotated);
  // The scale is rounded up to bf16, so that no code is over 127.
  const float step = larger(kTiny, largest_magnitude(rotated, width) / 127);
  *scale = static_cast<uint16_t>((bits_of(step) + 0xffff) >> 16);
  const float inverse = 1 / bfloat_to_float(*scale);
  for (int i = 0; i < width; i += kLanes) {
    store_bytes(codes + i, nearest(load<Floats>(rotated + i) * inverse));
  }
  return true;
}

// The codes as a type for FloatTile. Their scales are applied to the scores and to the weights.
struct Q8Codes {
  static constexpr int kBytes = 1;
  DRAFTLINE_INLINE static Floats read(const std::byte* at) {
    return to_floats(from_signed_bytes(at));
  }
};

}  // namespace
}  // namespace draftline::cpu
