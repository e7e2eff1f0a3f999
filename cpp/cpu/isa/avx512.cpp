// AVX-512 with VNNI, alone and with AMX. isa/portable.cpp says what each primitive does.
#ifdef __x86_64__

// GCC 12 warns about the vectors that its own AVX-512 header leaves undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/kernels/prelude.h"

// Compilers use AMX only where its intrinsics are called.
DRAFTLINE_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8")

namespace draftline::cpu {
namespace {

using Floats = Vectors<64>::Floats;
using Ints = Vectors<64>::Ints;
using Words = Vectors<64>::Words;

constexpr int kIntegerTileRows = 8;
constexpr int kFloatTileRows = 12;
constexpr bool kPairedColumns = true;
constexpr bool kUnsignedWeights = true;
constexpr bool kNarrowSums = false;

DRAFTLINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

DRAFTLINE_INLINE __m256i load_shorts(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

DRAFTLINE_INLINE Words from_bytes(const std::byte* from) {
  return Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

DRAFTLINE_INLINE Ints from_signed_bytes(const std::byte* from) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

DRAFTLINE_INLINE Floats from_bf16(const std::byte* from) {
  return Floats(Words(_mm512_cvtepu16_epi32(load_shorts(from))) << 16);
}

DRAFTLINE_INLINE Floats from_fp16(const std::byte* from) {
  return _mm512_cvtph_ps(load_shorts(from));
}

DRAFTLINE_INLINE void store_fp16(uint16_t* to, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

DRAFTLINE_INLINE void store_bytes(int8_t* to, Ints x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(x)));
}

DRAFTLINE_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

// A permutation reads 32 entries, and the index's upper bits choose among the results.
template <unsigned kEntries>
DRAFTLINE_INLINE __m512i select_entry(const uint32_t* table, __m512i at) {
  constexpr unsigned kHalf = kEntries / 2;
  if constexpr (kEntries == 32) {
    return _mm512_permutex2var_epi32(_mm512_loadu_si512(table), at,
                                     _mm512_loadu_si512(table + kHalf));
  } else {
    return _mm512_mask_blend_epi32(_mm512_test_epi32_mask(at, _mm512_set1_epi32(kHalf)),
                                   select_entry<kHalf>(table, at),
                                   select_entry<kHalf>(table + kHalf, at));
  }
}

DRAFTLINE_INLINE Words gather(const uint32_t* table, const std::byte* words, int byte) {
  return Words(select_entry<256>(table, __m512i(Words(_mm512_loadu_si512(words)) >> (8 * byte))));
}

DRAFTLINE_INLINE Ints dot_shorts(Ints a, Ints b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

DRAFTLINE_INLINE Ints dot_bytes(Ints sum, Words weights, const int8_t* sixteen, int quad) {
  // GCC would load the quad with an instruction of its own, and the decoder would be the limit.
  const auto& values = *reinterpret_cast<const int8_t (*)[4]>(sixteen + 4 * quad);
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(values));
  return sum;
}

DRAFTLINE_INLINE Ints widen(Ints sum, Ints factor) { return sum * factor; }

DRAFTLINE_INLINE Ints byte_factor(Words word, int byte, bool) {
  return Ints(word << (24 - 8 * byte)) >> 24;
}

}  // namespace
}  // namespace draftline::cpu

#include "cpu/isa/amx_tile.h"
#include "cpu/kernels/table.h"

DRAFTLINE_END_TARGET

namespace draftline::cpu {
extern constexpr Kernels kAvx512Kernels = kTable;
extern constexpr Kernels kAmxKernels = [] {
  Kernels kernels = kTable;
  kernels.for_type = amx_for_type;
  return kernels;
}();
}  // namespace draftline::cpu

#endif
