// Activations for 8-bit weights on AVX2.
//
// Products of full bytes overflow a 16-bit sum at once, and the usual cures double the work.
// Instead, the eight values that meet in one sum get a step of their own, just coarse enough that
// no weights can overflow it. The step is an integer gain times the row's scale, and the
// multiplication that widens the sum applies the gain for free. An outlier then coarsens 7
// neighbours rather than 31, which pays for the lost range.
#pragma once

#include "cpu/kernels/quantize.h"

namespace draftline::cpu {
namespace {

struct GainedBlock {
  static constexpr int kValues = kGroup;
  static constexpr int kRun = 16;
  static constexpr int kZero = 128;
  static constexpr bool kGains = true;

  int8_t codes[kValues];
  int32_t starts[2];
  int32_t gains[2];  // for each run, the 16-bit gains of its two sums
  float scale;       // the same throughout a row

  // Each stage is a long chain of dependent instructions. In loops of their own, many blocks'
  // chains overlap.
  static void quantize(const float* x, int width, std::byte* out) {
    const float largest = largest_magnitude(x, width);
    const float inverse = kRange / larger(kTiny, largest);
    auto* blocks = reinterpret_cast<GainedBlock*>(out);
    const int count = width / kValues;
    for (int b = 0; b < count; ++b) blocks[b].choose_gains(x + b * kValues, inverse);
    for (int b = 0; b < count; ++b) blocks[b].round(x + b * kValues, inverse);
    for (int b = 0; b < count; ++b) blocks[b].finish(largest / kRange);
  }

 private:
  // Limits on codes before rounding, which can add a half to each.
  static constexpr float kPairLimit = 126.9F;  // 255 * 128 fits the product, which saturates
  static constexpr float kSumLimit = 251;      // 128 * 255 fits the finished sum
  static constexpr float kGainLimit = 16000;   // a block's four sums times this fit 32 bits
  // The row's largest value, in units of its scale.
  static constexpr float kRange = kGainLimit * kSumLimit / 8;

  // The low half gets run 0 and the high half run 1, with their first sums in the even lanes.
  template <typename Op>
  DRAFTLINE_INLINE static Floats by_sum(const Floats (&runs)[2], Op op) {
    return fold<2>(op(Floats(_mm256_permute2f128_ps(runs[0], runs[1], 0x20)),
                      Floats(_mm256_permute2f128_ps(runs[0], runs[1], 0x31))),
                   op);
  }

  // The first word of each half.
  DRAFTLINE_INLINE static void store_runs(int32_t* to, __m256i x) {
    _mm_storeu_si64(to,
                    _mm_unpacklo_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
  }

  DRAFTLINE_INLINE void choose_gains(const float* x, float inverse) {
    Floats sizes[2];  // |a| + |b| for each pair
    Floats peaks[2];  // twice the largest of |a|, |b| and |a + b|
    DRAFTLINE_UNROLL
    for (int run = 0; run < 2; ++run, x += kRun) {
      const Floats a = _mm256_shuffle_ps(load<Floats>(x), load<Floats>(x + kLanes), 0x88);
      const Floats b = _mm256_shuffle_ps(load<Floats>(x), load<Floats>(x + kLanes), 0xdd);
      sizes[run] = magnitude(a) + magnitude(b);
      peaks[run] = sizes[run] + magnitude(a + b);
    }
    const Floats steps = larger(by_sum(peaks, larger) * (inverse / (2 * kPairLimit)),
                                by_sum(sizes, plus) * (inverse / kSumLimit));
    const __m256i rounded_up = _mm256_cvttps_epi32(steps + 1.0F);
    store_runs(gains, _mm256_packs_epi32(rounded_up, rounded_up));
  }

  DRAFTLINE_INLINE void round(const float* x, float inverse) {
    const __m128 factors = inverse / _mm_cvtepi32_ps(_mm_cvtepi16_epi32(_mm_loadu_si64(gains)));
    __m256i shorts[2];
    DRAFTLINE_UNROLL
    for (int run = 0; run < 2; ++run, x += kRun) {
      const Floats factor = _mm256_permutevar8x32_ps(
          _mm256_castps128_ps256(factors), __m256i(Ints{0, 0, 1, 1, 0, 0, 1, 1} + 2 * run));
      shorts[run] = _mm256_packs_epi32(_mm256_cvtps_epi32(load<Floats>(x) * factor),
                                       _mm256_cvtps_epi32(load<Floats>(x + kLanes) * factor));
    }
    // Packing works within halves, which shuffles the quads.
    store(codes, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(shorts[0], shorts[1]),
                                             __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
  }

  DRAFTLINE_INLINE void finish(float row_scale) {
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), load<__m256i>(codes));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
    store_runs(starts, _mm256_mullo_epi16(sums, _mm256_set1_epi16(-kZero)));
    scale = row_scale;
  }
};

}  // namespace
}  // namespace draftline::cpu
