// Activations as signed bytes. Each row is quantized alone, so no row can affect another.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

// The lanes whose products dot_bytes adds together when sums are narrow: the first two bytes of
// every word go to one 16-bit sum, and the last two to another.
constexpr int kSameSum = ~2 & (kPanel - 1);

// Where a sum of products with unsigned codes must start in order to end as if `zero` had been
// taken from each code. A narrow sum may wrap on the way. `sums` is folded over kSameSum.
DRAFTLINE_INLINE int32_t start_of(Ints sums, int zero) {
  if constexpr (kNarrowSums) {
    return static_cast<int32_t>((static_cast<uint32_t>(-zero * sums[0]) & 0xffff) |
                                static_cast<uint32_t>(-zero * sums[2]) << 16);
  } else {
    return -zero * (sums[0] + sums[2]);
  }
}

// Compared as integers, so that a NaN wins and spreads to the outputs.
DRAFTLINE_INLINE float largest_magnitude(const float* x, int count) {
  Ints largest{};
  for (int i = 0; i < count; i += kLanes) {
    largest = larger(largest, Ints(magnitude(load<Floats>(x + i))));
  }
  return Floats(fold(largest, larger))[0];
}

// Blocks smaller than this round to zero; their reciprocals could overflow.
constexpr float kTiny = 1e-30F;

// `Values` activations under one scale. A run is as many as are summed before an integer scale is
// applied or a narrow sum is widened, and `Zero` is the weight code that stands for nothing.
// `Summed` values share an offset.
// AMX reads a large block's codes a cache line at a time.
template <int Values, int Run, int Zero, int Summed = kGroup>
struct alignas(Values > kGroup && kLanes == kPanel ? kCacheLine : alignof(float)) ScaledBlock {
  static constexpr int kValues = Values;
  static constexpr int kRun = Run;
  static constexpr int kZero = Zero;
  static constexpr int kSummed = Summed;
  static constexpr bool kGains = false;

  int8_t codes[kValues];
  int32_t starts[kValues / kRun];
  float scale;
  // For types with offsets: a lone group's sum, or the sums of each group's codes. Those are in the
  // order 0, 2, 1, 3, 4, 6, 5, 7, in which masking a word of minima pairs them.
  std::conditional_t<kValues == kGroup, float, int16_t[kValues / kSummed]> sums;

  static void quantize(const float* x, int width, std::byte* out) {
    auto* block = reinterpret_cast<ScaledBlock*>(out);
    for (const float* end = x + width; x < end; x += kValues, ++block) {
      const float largest = largest_magnitude(x, kValues);
      const float inverse = 127 / larger(kTiny, largest);
      block->scale = largest / 127;
      for (int group = 0; group < kValues; group += kSummed) {
        int group_sum = 0;
        DRAFTLINE_UNROLL
        for (int run = group; run < group + kSummed; run += kRun) {
          Ints sums{};
          DRAFTLINE_UNROLL
          for (int i = 0; i < kRun; i += kLanes) {
            const Ints codes = nearest(load<Floats>(x + run + i) * inverse);
            store_bytes(block->codes + run + i, codes);
            sums = Ints(Words(sums) + Words(codes));
          }
          sums = Ints(fold<kSameSum>(Words(sums), plus) << 16) >> 16;  // in range even after a NaN
          block->starts[run / kRun] = start_of(sums, kZero);
          group_sum += sums[0] + sums[2];
        }
        if constexpr (kValues == kGroup) {
          block->sums = block->scale * static_cast<float>(group_sum);
        } else {
          const int g = group / kSummed;
          block->sums[g / 4 * 4 + g % 2 * 2 + g / 2 % 2] = static_cast<int16_t>(group_sum);
        }
      }
    }
  }
};

// What an instruction set with narrow sums must supply for 8-bit weights.
struct GainedBlock;

}  // namespace
}  // namespace draftline::cpu
