// The primitives in plain C++, for any processor. This file is also their definition.
#include "cpu/kernels/prelude.h"

namespace draftline::cpu {
namespace {

using Floats = Vectors<16>::Floats;
using Ints = Vectors<16>::Ints;
using Words = Vectors<16>::Words;

// The heights of register tiles.
constexpr int kIntegerTileRows = 1;
constexpr int kFloatTileRows = 2;

// Whether F16 and BF16 weights are multiplied two columns at a time: see kernels/float_tile.h.
constexpr bool kPairedColumns = false;
// Whether dot_bytes reads the weights as unsigned.
constexpr bool kUnsignedWeights = false;
// Whether dot_bytes keeps two 16-bit sums in each lane, one for each pair of bytes.
constexpr bool kNarrowSums = false;

// a * b + c, rounded once where the processor can do that
DRAFTLINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

DRAFTLINE_INLINE Words load_shorts(const std::byte* from) {
  uint16_t shorts[4];
  std::memcpy(shorts, from, sizeof shorts);
  return Words{shorts[0], shorts[1], shorts[2], shorts[3]};
}

DRAFTLINE_INLINE Words from_bytes(const std::byte* from) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}

DRAFTLINE_INLINE Ints from_signed_bytes(const std::byte* from) {
  return Ints(from_bytes(from) << 24) >> 24;
}

DRAFTLINE_INLINE Floats from_bf16(const std::byte* from) { return Floats(load_shorts(from) << 16); }

DRAFTLINE_INLINE Floats from_fp16(const std::byte* from) {
  const Words bits = load_shorts(from);
  const auto rest = Ints(bits & 0x7fff);
  const Ints rebias = rest < 0x7c00 ? Ints{} + ((127 - 15) << 23) : Ints{} + ((255 - 31) << 23);
  const Floats subnormal = __builtin_convertvector(rest, Floats) * 0x1p-24F;
  const Floats magnitude = rest < 0x400 ? subnormal : Floats((rest << 13) + rebias);
  return Floats(Words(magnitude) | (bits & 0x8000) << 16);
}

DRAFTLINE_INLINE void store_fp16(uint16_t* to, Floats x) {
  for (int i = 0; i < 4; ++i) to[i] = float_to_half(x[i]);
}

DRAFTLINE_INLINE void store_bytes(int8_t* to, Ints x) {
  for (int i = 0; i < 4; ++i) to[i] = static_cast<int8_t>(x[i]);
}

// Replaces each byte, which is below 16, by that byte of the table, which repeats every 16.
DRAFTLINE_INLINE Words look_up(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found{};
  for (int i = 0; i < 16; ++i) found[i] = Bytes(table)[Bytes(indices)[i]];
  return Words(found);
}

// The entries of a table of 256 that one byte of each word selects.
DRAFTLINE_INLINE Words gather(const uint32_t* table, const std::byte* words, int byte) {
  const auto* at = reinterpret_cast<const uint8_t*>(words) + byte;
  return Words{table[at[0]], table[at[4]], table[at[8]], table[at[12]]};
}

// The sum of the two products of signed 16-bit numbers in each lane.
DRAFTLINE_INLINE Ints dot_shorts(Ints a, Ints b) {
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

// Adds to each lane the products of its four bytes with one quad of sixteen signed values, none of
// which is -128. `quad` is a constant.
DRAFTLINE_INLINE Ints dot_bytes(Ints sum, Words weights, const int8_t* sixteen, int quad) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const auto w = Shorts(weights);
  const auto v = Shorts(Ints{} + quad_of(sixteen, quad));
  const auto pairs = Ints((w << 8 >> 8) * (v << 8 >> 8) + (w >> 8) * (v >> 8));
  return sum + (pairs << 16 >> 16) + (pairs >> 16);
}

// What dot_bytes has summed, as 32 bits, times a factor.
DRAFTLINE_INLINE Ints widen(Ints sum, Ints factor) { return sum * factor; }

// One signed byte of each word as a factor. The flag says whether any can be negative.
DRAFTLINE_INLINE Ints byte_factor(Words word, int byte, bool) {
  return Ints(word << (24 - 8 * byte)) >> 24;
}

}  // namespace
}  // namespace draftline::cpu

#include "cpu/kernels/table.h"

namespace draftline::cpu {
extern constexpr Kernels kPortableKernels = kTable;
}
