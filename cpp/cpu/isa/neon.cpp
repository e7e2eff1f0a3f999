// NEON with the dot-product extension. isa/portable.cpp says what each primitive does.
#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/kernels/prelude.h"

#ifdef __clang__
DRAFTLINE_BEGIN_TARGET("dotprod")
#else
DRAFTLINE_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

namespace draftline::cpu {
namespace {

using Floats = Vectors<16>::Floats;
using Ints = Vectors<16>::Ints;
using Words = Vectors<16>::Words;

constexpr int kIntegerTileRows = 4;
constexpr int kFloatTileRows = 4;
constexpr bool kPairedColumns = false;
constexpr bool kUnsignedWeights = false;
constexpr bool kNarrowSums = false;

DRAFTLINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

DRAFTLINE_INLINE uint16x4_t load_shorts(const std::byte* from) {
  return vld1_u16(reinterpret_cast<const uint16_t*>(from));
}

DRAFTLINE_INLINE Words from_bytes(const std::byte* from) {
  uint32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

DRAFTLINE_INLINE Ints from_signed_bytes(const std::byte* from) {
  uint32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

DRAFTLINE_INLINE Floats from_bf16(const std::byte* from) {
  return Floats(vshll_n_u16(load_shorts(from), 16));
}

DRAFTLINE_INLINE Floats from_fp16(const std::byte* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_shorts(from)));
}

DRAFTLINE_INLINE void store_fp16(uint16_t* to, Floats x) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

DRAFTLINE_INLINE void store_bytes(int8_t* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  __builtin_memcpy(to, &bytes, 4);
}

DRAFTLINE_INLINE Words look_up(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

DRAFTLINE_INLINE Words gather(const uint32_t* table, const std::byte* words, int byte) {
  const auto* at = reinterpret_cast<const uint8_t*>(words) + byte;
  return Words{table[at[0]], table[at[4]], table[at[8]], table[at[12]]};
}

DRAFTLINE_INLINE Ints dot_shorts(Ints a, Ints b) {
  const auto x = int16x8_t(a);
  const auto y = int16x8_t(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

DRAFTLINE_INLINE Ints dot_bytes(Ints sum, Words weights, const int8_t* sixteen, int quad) {
  const int8x16_t values = vld1q_s8(sixteen);
  if (quad == 0) return vdotq_laneq_s32(sum, int8x16_t(weights), values, 0);
  if (quad == 1) return vdotq_laneq_s32(sum, int8x16_t(weights), values, 1);
  if (quad == 2) return vdotq_laneq_s32(sum, int8x16_t(weights), values, 2);
  return vdotq_laneq_s32(sum, int8x16_t(weights), values, 3);
}

DRAFTLINE_INLINE Ints widen(Ints sum, Ints factor) { return sum * factor; }

DRAFTLINE_INLINE Ints byte_factor(Words word, int byte, bool) {
  return Ints(word << (24 - 8 * byte)) >> 24;
}

}  // namespace
}  // namespace draftline::cpu

#include "cpu/kernels/table.h"

DRAFTLINE_END_TARGET

namespace draftline::cpu {
extern constexpr Kernels kNeonKernels = kTable;
}

#endif
