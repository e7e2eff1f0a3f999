#include "quant/widen.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "quant/blocks.h"

namespace draftline {
namespace {

// Under their GGUF ids. DType names only what the back ends compute with.
constexpr auto kOneBit = static_cast<DType>(41);
constexpr auto kTwoBits = static_cast<DType>(42);
constexpr auto kFp8 = static_cast<DType>(43);

// Q1_0 and Q2_0 are an fp16 scale d and 16 bytes of codes, from the lowest bits up. Q1_0's stand
// for -d and d, and Q2_0's for -d, 0, d and 2d. Q4_0's code n stands for (n - 8) * d.
template <int kBits>
std::vector<std::byte> to_q4_0(std::span<const std::byte> blocks) {
  constexpr size_t kBlockBytes = 18, kGroups = 128 / kBits / kGroup;
  std::vector<std::byte> wide(blocks.size() * kGroups);
  for (size_t group = 0; group < wide.size() / kBlockBytes; ++group) {
    const std::byte* from = &blocks[group / kGroups * kBlockBytes];
    const auto nibble = [&](size_t i) {
      const size_t bit = (group % kGroups * kGroup + i) * kBits;
      const int code = std::to_integer<int>(from[2 + bit / 8] >> bit % 8) & ((1 << kBits) - 1);
      return static_cast<std::byte>(7 + code * (kBits == 1 ? 2 : 1));
    };
    std::byte* to = std::copy_n(from, 2, &wide[group * kBlockBytes]);
    for (size_t i = 0; i < kGroup / 2; ++i) to[i] = nibble(i) | nibble(i + kGroup / 2) << 4;
  }
  return wide;
}

// E4M3 is a sign, four bits of exponent with a bias of 7, and three of fraction. It has no
// infinity, and one NaN of each sign.
std::vector<std::byte> to_f16(std::span<const std::byte> values) {
  uint16_t halves[256];
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float magnitude = std::ldexp(static_cast<float>(exponent > 0 ? 8 + fraction : fraction),
                                       std::max(exponent, 1) - 10);
    halves[byte] = (byte & 127) == 127 ? 0x7e00 : float_to_half(magnitude) | (byte & 128) << 8;
  }
  std::vector<std::byte> wide(2 * values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&wide[2 * i], &halves[std::to_integer<int>(values[i])], 2);
  }
  return wide;
}

}  // namespace

DType widened_type(DType type) {
  return type == kOneBit || type == kTwoBits ? DType::Q4_0 : type == kFp8 ? DType::F16 : type;
}

std::vector<std::byte> widen(DType type, std::span<const std::byte> blocks) {
  if (type == kFp8) return to_f16(blocks);
  return type == kOneBit ? to_q4_0<1>(blocks) : to_q4_0<2>(blocks);
}

}  // namespace draftline
