// AVX2 with FMA and F16C. isa/portable.cpp says what each primitive does.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/kernels/prelude.h"

DRAFTLINE_BEGIN_TARGET("avx2,fma,f16c")

namespace draftline::cpu {
namespace {

using Floats = Vectors<32>::Floats;
using Ints = Vectors<32>::Ints;
using Words = Vectors<32>::Words;

constexpr int kIntegerTileRows = 4;
constexpr int kFloatTileRows = 6;
constexpr bool kPairedColumns = false;
constexpr bool kUnsignedWeights = true;
constexpr bool kNarrowSums = true;

DRAFTLINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

DRAFTLINE_INLINE __m128i load_shorts(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

DRAFTLINE_INLINE Words from_bytes(const std::byte* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

DRAFTLINE_INLINE Ints from_signed_bytes(const std::byte* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

DRAFTLINE_INLINE Floats from_bf16(const std::byte* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(load_shorts(from))) << 16);
}

DRAFTLINE_INLINE Floats from_fp16(const std::byte* from) {
  return _mm256_cvtph_ps(load_shorts(from));
}

DRAFTLINE_INLINE void store_fp16(uint16_t* to, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

DRAFTLINE_INLINE void store_bytes(int8_t* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

DRAFTLINE_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

// The gather instruction is several times slower than this on many processors.
DRAFTLINE_INLINE Words gather(const uint32_t* table, const std::byte* words, int byte) {
  const auto* at = reinterpret_cast<const uint8_t*>(words) + byte;
  Words e[8];
  DRAFTLINE_UNROLL
  for (int lane = 0; lane < 8; ++lane) e[lane] = Words{} + table[at[4 * lane]];
  DRAFTLINE_UNROLL
  for (int i = 0; i < 8; i += 2)
    e[i] = Words(_mm256_blend_epi32(__m256i(e[i]), __m256i(e[i + 1]), 0xaa));
  return Words(_mm256_blend_epi32(_mm256_blend_epi32(__m256i(e[0]), __m256i(e[2]), 0xcc),
                                  _mm256_blend_epi32(__m256i(e[4]), __m256i(e[6]), 0xcc), 0xf0));
}

DRAFTLINE_INLINE Ints dot_shorts(Ints a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

DRAFTLINE_INLINE Ints dot_bytes(Ints sum, Words weights, const int8_t* sixteen, int quad) {
  const __m256i values = _mm256_set1_epi32(quad_of(sixteen, quad));
  sum = Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), values)));
  // Otherwise the compiler regroups the additions and spills the products that wait for them.
  asm volatile("" : "+x"(sum));
  return sum;
}

DRAFTLINE_INLINE Ints widen(Ints sum, Ints factor) { return dot_shorts(sum, factor); }

// A factor fills both halves of its lane. A selector with its top bit set makes a zero byte.
DRAFTLINE_INLINE Ints byte_factor(Words word, int byte, bool negative) {
  const Words low = (Words{0, 4, 8, 12, 0, 4, 8, 12} + byte) * 0x00010001;
  if (!negative) return Ints(_mm256_shuffle_epi8(__m256i(word), __m256i(low | 0x80008000)));
  return Ints(_mm256_srai_epi16(_mm256_shuffle_epi8(__m256i(word), __m256i(low << 8)), 8));
}

}  // namespace
}  // namespace draftline::cpu

#include "cpu/isa/avx2_gains.h"
#include "cpu/kernels/table.h"

DRAFTLINE_END_TARGET

namespace draftline::cpu {
extern constexpr Kernels kAvx2Kernels = kTable;
}

#endif
