// A block is 256 values in groups. A group's scale, and in Q4_K and Q5_K its offset, are small
// integers that multiply an F16 unit of the block. Encoding has three steps:
//   1. For each group, try several ways to spread its range over the codes, fit a scale and an
//      offset to each by weighted least squares, and keep the best.
//   2. Choose the block's units so that the largest fits use the integers' whole range.
//   3. For each group, try the integers around its fit, and round the values with the best.
// Four groups are searched at once, one in each lane of a SIMD vector.
#include "quant/k_quants.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/error.h"
#include "core/half.h"

namespace draftline {
namespace {

constexpr size_t kBlockValues = 256;
constexpr int kLanes = 4;  // native to both SSE2 and NEON
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

constexpr Lanes kZeros = {};
constexpr Lanes kInfinity = kZeros + std::numeric_limits<float>::infinity();
// Added before rounding, these give the two integers around a number.
constexpr std::array kFloorAndCeiling = {-0.49F, 0.49F};

Lanes lesser(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes greater(Lanes a, Lanes b) { return a > b ? a : b; }
Lanes magnitude(Lanes x) { return greater(x, -x); }
// A group of zeros has a zero divisor, which gives zero.
Lanes ratio(Lanes above, Lanes below) { return above / (below == 0 ? kInfinity : below); }

struct Range {
  float low;
  float high;

  // The nearest integer in the range, or `low` for a NaN.
  Lanes round(Lanes x) const {
    constexpr float kNoFraction = 0x1.8p23F;  // floats of this size are integers
    return lesser(greater(x, kZeros + low), kZeros + high) + kNoFraction - kNoFraction;
  }
};

// value = scale * code - offset
struct Fit {
  Lanes scale = {};
  Lanes offset = {};
  Lanes error = kInfinity;

  void keep_better(const Fit& other) {
    const auto better = other.error < error;
    scale = better ? other.scale : scale;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
  }
};

// Four consecutive groups of `kSize` values.
template <int kSize>
class Groups {
 public:
  Groups(const float* values, const float* importance, Range codes) : codes_(codes) {
    Lanes rms = {};
    for (int i = 0; i < kSize; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        x_[i][lane] = values[lane * kSize + i];
        weight_[i][lane] = importance[lane * kSize + i];
      }
      rms += x_[i] * x_[i];
      lowest_ = lesser(lowest_, x_[i]);
      highest_ = greater(highest_, x_[i]);
    }
    for (int lane = 0; lane < kLanes; ++lane) rms[lane] = std::sqrt(rms[lane] / kSize);
    // A model depends most on a group's outliers and on its values near zero, which tend to
    // multiply the largest activations. The shape follows the Fisher information of SmolLM2.
    const Lanes inverse = ratio(kZeros + 1, 3 * rms);
    for (int i = 0; i < kSize; ++i) {
      const Lanes squared = (x_[i] * inverse) * (x_[i] * inverse);
      weight_[i] *= squared * squared + (10 * magnitude(x_[i]) < rms ? kZeros + 2 : kZeros + 1);
      sum_ += weight_[i];
      sum_x_ += weight_[i] * x_[i];
    }
  }

  // The offset is never negative, since the format stores no sign.
  Fit fit_affine() const {
    // By how many codes the group's range overshoots each end of the codes' range.
    constexpr std::array kOvershoots = {-0.3F, 0.0F, 0.3F, 0.6F};
    const Lanes per_span = ratio(kZeros + 1, highest_ - lowest_);
    // Where a group's values are all alike, the fitted slope is rounding noise.
    const Lanes largest_offset = (highest_ - lowest_) / codes_.high - lowest_;
    Fit best;
    for (const float below : kOvershoots) {
      for (const float above : kOvershoots) {
        const Lanes gain = (codes_.high + below + above) * per_span;
        const Sums sums = code_sums(gain, -lowest_ * gain - below);
        const Lanes slope = ratio(sum_ * sums.code_x - sums.code * sum_x_,
                                  sum_ * sums.code_code - sums.code * sums.code);
        const Lanes offset = (slope * sums.code - sum_x_) / sum_;
        best.keep_better(fit_scale(sums, lesser(greater(offset, kZeros), largest_offset)));
      }
    }
    return best;
  }

  // Signed codes reach one step further below zero, so the extreme value goes to that end.
  Fit fit_symmetric() const {
    const Lanes per_extreme = ratio(kZeros + 1, highest_ > -lowest_ ? highest_ : lowest_);
    Fit best;
    for (int trial = -1; trial < 11; ++trial) {
      const Lanes gain = (codes_.low + 0.4F * static_cast<float>(trial)) * per_extreme;
      best.keep_better(fit_scale(code_sums(gain, kZeros), kZeros));
    }
    return best;
  }

  Lanes rounding_error(Lanes scale, Lanes offset) const {
    const Lanes gain = ratio(kZeros + 1, scale);
    Lanes error = {};
    for (int i = 0; i < kSize; ++i) {
      const Lanes shifted = x_[i] + offset;
      const Lanes residual = scale * codes_.round(shifted * gain) - shifted;
      error += weight_[i] * residual * residual;
    }
    return error;
  }

  // Writes the codes in the values' order, counted from the lowest code.
  void write_codes(Lanes scale, Lanes offset, uint8_t* out) const {
    const Lanes gain = ratio(kZeros + 1, scale);
    for (int i = 0; i < kSize; ++i) {
      const Lanes code = codes_.round((x_[i] + offset) * gain) - codes_.low;
      for (int lane = 0; lane < kLanes; ++lane) {
        out[lane * kSize + i] = static_cast<uint8_t>(code[lane]);
      }
    }
  }

 private:
  struct Sums {  // weighted, over a group
    Lanes code;
    Lanes code_code;
    Lanes code_x;
  };

  Sums code_sums(Lanes gain, Lanes shift) const {
    Sums sums = {};
    for (int i = 0; i < kSize; ++i) {
      const Lanes code = codes_.round(x_[i] * gain + shift);
      const Lanes weighted = weight_[i] * code;
      sums.code += weighted;
      sums.code_code += weighted * code;
      sums.code_x += weighted * x_[i];
    }
    return sums;
  }

  // The error leaves out the weighted sum of x², which all trials share.
  Fit fit_scale(const Sums& sums, Lanes offset) const {
    const Lanes overlap = sums.code_x + offset * sums.code;
    const Lanes scale = ratio(overlap, sums.code_code);
    return {scale, offset, offset * (2 * sum_x_ + offset * sum_) - scale * overlap};
  }

  Range codes_;
  Lanes x_[kSize];
  Lanes weight_[kSize];
  Lanes lowest_ = {};  // at most zero
  Lanes highest_ = -kInfinity;
  Lanes sum_ = {};
  Lanes sum_x_ = {};
};

// The F16 unit of which the value of greatest magnitude is `multiple` times.
template <size_t kCount>
uint16_t unit_for(const std::array<Fit, kCount>& fits, Lanes Fit::* field, float multiple) {
  float extreme = 0;
  for (const Fit& fit : fits) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (std::abs((fit.*field)[lane]) > std::abs(extreme)) extreme = (fit.*field)[lane];
    }
  }
  return float_to_half(extreme / multiple);
}

// Packs `kBits` bits of each code, from `first_bit` up. A run of `width` bytes takes the next
// `width` codes in its lowest bits, the `width` after those in the bits above, and so on.
template <int kBits>
uint8_t* pack_codes(const uint8_t* codes, int first_bit, size_t width, uint8_t* out) {
  for (const uint8_t* end = codes + kBlockValues; codes < end; out += width) {
    std::fill_n(out, width, 0);
    for (int shift = 0; shift < 8; shift += kBits, codes += width) {
      for (size_t i = 0; i < width; ++i) {
        out[i] |= (codes[i] >> first_bit & ((1 << kBits) - 1)) << shift;
      }
    }
  }
  return out;
}

// Q4_K and Q5_K: two units, twelve bytes of scales and offsets, any fifth bits, the low bits.
template <int kBits>
void encode_affine_block(const float* values, const float* importance, uint8_t* out) {
  constexpr Range kCodes = {0, (1 << kBits) - 1};
  constexpr Range kMultiples = {0, 63};
  const std::array halves = {Groups<32>(values, importance, kCodes),
                             Groups<32>(values + 128, importance + 128, kCodes)};
  const std::array fits = {halves[0].fit_affine(), halves[1].fit_affine()};
  const std::array units = {unit_for(fits, &Fit::scale, kMultiples.high),
                            unit_for(fits, &Fit::offset, kMultiples.high)};
  const Lanes scale_unit = kZeros + half_to_float(units[0]);
  const Lanes offset_unit = kZeros + half_to_float(units[1]);

  uint8_t codes[kBlockValues];
  std::array<Fit, 2> multiples;
  for (size_t half = 0; half < 2; ++half) {
    Fit& best = multiples[half];
    for (const float scale_step : kFloorAndCeiling) {
      for (const float offset_step : {-1.0F, 0.0F, 1.0F}) {
        const Lanes scale = kMultiples.round(ratio(fits[half].scale, scale_unit) + scale_step);
        const Lanes offset = kMultiples.round(ratio(fits[half].offset, offset_unit) + offset_step);
        best.keep_better(
            {scale, offset, halves[half].rounding_error(scale * scale_unit, offset * offset_unit)});
      }
    }
    halves[half].write_codes(best.scale * scale_unit, best.offset * offset_unit,
                             codes + half * 128);
  }

  std::memcpy(out, units.data(), sizeof units);
  // Six bits each. Groups 0-3 have a byte of their own, whose spare bits go to groups 4-7.
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto scale = static_cast<int>(multiples[1].scale[lane]);
    const auto offset = static_cast<int>(multiples[1].offset[lane]);
    out[4 + lane] = static_cast<int>(multiples[0].scale[lane]) | scale >> 4 << 6;
    out[8 + lane] = static_cast<int>(multiples[0].offset[lane]) | offset >> 4 << 6;
    out[12 + lane] = (scale & 15) | (offset & 15) << 4;
  }
  pack_codes<4>(codes, 0, 32, kBits == 5 ? pack_codes<1>(codes, 4, 32, out + 16) : out + 16);
}

// Q6_K: the low bits, the high bits, sixteen signed scales, one unit.
void encode_symmetric_block(const float* values, const float* importance, uint8_t* out) {
  constexpr Range kMultiples = {-128, 127};
  const auto quarter = [=](size_t index) {
    return Groups<16>(values + index * 64, importance + index * 64, {-32, 31});
  };
  const std::array quarters = {quarter(0), quarter(1), quarter(2), quarter(3)};
  std::array<Fit, 4> fits;
  std::ranges::transform(quarters, fits.begin(), &Groups<16>::fit_symmetric);
  const uint16_t stored_unit = unit_for(fits, &Fit::scale, kMultiples.low);
  const Lanes unit = kZeros + half_to_float(stored_unit);

  uint8_t codes[kBlockValues];
  for (size_t index = 0; index < 4; ++index) {
    Fit best;
    for (const float step : kFloorAndCeiling) {
      const Lanes scale = kMultiples.round(ratio(fits[index].scale, unit) + step);
      best.keep_better({scale, kZeros, quarters[index].rounding_error(scale * unit, kZeros)});
    }
    quarters[index].write_codes(best.scale * unit, kZeros, codes + index * 64);
    for (int lane = 0; lane < kLanes; ++lane) {
      out[192 + index * kLanes + lane] = static_cast<int>(best.scale[lane]);
    }
  }
  pack_codes<2>(codes, 4, 32, pack_codes<4>(codes, 0, 64, out));
  std::memcpy(out + 208, &stored_unit, sizeof stored_unit);
}

}  // namespace

void encode_k_quant(DType type, std::span<const float> values, std::span<const float> importance,
                    std::span<std::byte> blocks) {
  const auto encode = type == DType::Q4_K   ? encode_affine_block<4>
                      : type == DType::Q5_K ? encode_affine_block<5>
                      : type == DType::Q6_K ? encode_symmetric_block
                                            : nullptr;
  if (!encode) fail(Fault::Unsupported, "there is no encoder for type ", static_cast<int>(type));
  const TypeInfo& info = type_info(type);
  const size_t count = values.size() / kBlockValues;
  const size_t columns = importance.size();
  if (columns == 0 || columns % kBlockValues != 0 || values.size() % columns != 0 ||
      blocks.size() != count * info.block_bytes) {
    fail(Fault::Argument, values.size(), " values in rows of ", columns, " do not fill ",
         blocks.size(), " bytes of ", info.name);
  }
  auto* out = reinterpret_cast<uint8_t*>(blocks.data());
  for (size_t at = 0; at < values.size(); at += kBlockValues, out += info.block_bytes) {
    encode(&values[at], &importance[at % columns], out);
  }
}

}  // namespace draftline
