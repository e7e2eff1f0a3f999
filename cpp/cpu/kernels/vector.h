// Vector functions that need only the compiler's own operators.
#pragma once

namespace draftline::cpu {
namespace {

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kParts = kPanel / kLanes;  // vectors across a panel

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <typename T>
DRAFTLINE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
DRAFTLINE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

DRAFTLINE_INLINE Floats splat(float value) { return value - Floats{}; }
DRAFTLINE_INLINE Ints splat(int32_t value) { return value - Ints{}; }

// from[0] in the even lanes, and from[1] in the odd ones.
DRAFTLINE_INLINE Floats splat_pair(const float* from) {
  return Floats(load<uint64_t>(from) + Vectors<sizeof(Floats)>::Longs{});
}

// For the end of an array: only the first `count` lanes touch memory.
DRAFTLINE_INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]] {
    return load<Floats>(from);
  }
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load<Floats>(lanes);
}

DRAFTLINE_INLINE void store_first(float* to, int count, Floats value) {
  if (count >= kLanes) [[likely]] {
    return store(to, value);
  }
  float lanes[kLanes];
  store(lanes, value);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

DRAFTLINE_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

DRAFTLINE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
DRAFTLINE_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// `result`, or NaN where `input` is not finite. For functions that saturate, and would hide that.
DRAFTLINE_INLINE Floats nan_unless_finite(Floats input, Floats result) {
  return magnitude(input) < kInfinity ? result : splat(kNan);
}

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;
DRAFTLINE_INLINE Ints nearest(Floats x) {
  return Ints(Words(x + kRounder) - Words(splat(kRounder)));
}

struct Plus {
  template <typename V>
  DRAFTLINE_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// Both return `b` when either is NaN.
struct Larger {
  template <typename V>
  DRAFTLINE_INLINE V operator()(V a, V b) const {
    return a > b ? a : b;
  }
};
struct Smaller {
  template <typename V>
  DRAFTLINE_INLINE V operator()(V a, V b) const {
    return a < b ? a : b;
  }
};
constexpr Plus plus;
constexpr Larger larger;
constexpr Smaller smaller;

template <int kBit, typename V, int... kLane>
DRAFTLINE_INLINE V exchange(V x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ kBit)...);
}

// Combines the lanes whose numbers differ only in `kBits`, and gives each of them the result.
template <int kBits = kLanes - 1, typename V, typename Op>
DRAFTLINE_INLINE V fold(V x, Op op) {
  constexpr int kLowest = kBits & -kBits & (kLanes - 1);
  if constexpr (kLowest == 0) {
    return x;
  } else {
    return fold<kBits - kLowest>(
        op(x, exchange<kLowest>(x, std::make_integer_sequence<int, kLanes>())), op);
  }
}

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
template <int... kLane>
DRAFTLINE_INLINE Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane)...) +
         __builtin_shufflevector(a, b, (2 * kLane + 1)...);
}
DRAFTLINE_INLINE Floats add_pairs(Floats a, Floats b) {
  return add_pairs(a, b, std::make_integer_sequence<int, kLanes>());
}

// e^x within a few units in the last place. It is exactly 1 at 0, stops growing at 80, and is 0
// below -60, which keeps slow subnormal numbers out of the arithmetic that follows.
DRAFTLINE_INLINE Floats exponential(Floats x) {
  const Floats capped = smaller(splat(80.0F), x);
  const Floats shifted = fused(capped, splat(1.44269504F), splat(kRounder));
  const Floats n = shifted - kRounder;
  // ln 2 in two pieces, the first short enough to make its product exact
  const Floats r = fused(n, splat(-1.42860682e-6F), fused(n, splat(-0.693145752F), capped));
  Floats series = fused(splat(1.0F / 720), r, splat(1.0F / 120));
  series = fused(series, r, splat(1.0F / 24));
  series = fused(series, r, splat(1.0F / 6));
  series = fused(series, r, splat(0.5F));
  series = fused(series, r, splat(1.0F));
  series = fused(series, r, splat(1.0F));
  const auto power = Floats((Words(shifted) + 127) << 23);
  return x < -60.0F ? Floats{} : series * power;
}

DRAFTLINE_INLINE Floats gated(const GluActivation& gating, Floats gate, Floats value) {
  const Floats limit = splat(gating.limit);
  const Floats capped = smaller(limit, gate);
  const Floats logit = capped * fused(capped * gating.cubic, capped, splat(gating.slope));
  const Floats shifted = larger(-limit, smaller(limit, value)) + gating.offset;
  return nan_unless_finite(gate + value, shifted * (capped / (1.0F + exponential(-logit))));
}

}  // namespace
}  // namespace draftline::cpu
