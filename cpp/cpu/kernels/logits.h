// The passes over a whole vocabulary that sampling needs.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

inline bool below_infinity(const float* x, int count) {
  Ints below = splat(-1);
  for (int i = 0; i < count; i += kLanes) below &= load_first(x + i, count - i) < kInfinity;
  return fold(below, larger)[0] != 0;
}

// Finds the first stretch that holds the greatest value, then looks for it in that stretch alone.
inline int argmax(const float* x, int count) {
  constexpr int kChains = 4;
  constexpr int kStretch = 512;
  float best = -kInfinity;
  int best_stretch = 0;
  for (int stretch = 0; stretch < count; stretch += kStretch) {
    const int end = std::min(stretch + kStretch, count);
    Floats chains[kChains] = {splat(best), splat(best), splat(best), splat(best)};
    int i = stretch;
    for (; i + kChains * kLanes <= end; i += kChains * kLanes) {
      DRAFTLINE_UNROLL
      for (int c = 0; c < kChains; ++c) {
        chains[c] = larger(load<Floats>(x + i + c * kLanes), chains[c]);
      }
    }
    float top = fold(larger(larger(chains[0], chains[1]), larger(chains[2], chains[3])), larger)[0];
    for (; i < end; ++i) top = larger(x[i], top);
    if (top > best) {
      best = top;
      best_stretch = stretch;
    }
  }
  for (int i = best_stretch; i < count; ++i) {
    if (x[i] == best) return i;
  }
  return 0;
}

inline int find_at_least(const float* x, int begin, int count, float bar) {
  constexpr int kStretch = 4 * kLanes;
  for (; begin + kStretch <= count && !(x[begin] >= bar); begin += kStretch) {
    Floats top = splat(-kInfinity);
    DRAFTLINE_UNROLL
    for (int i = 0; i < kStretch; i += kLanes) top = larger(load<Floats>(x + begin + i), top);
    if (fold(top, larger)[0] >= bar) break;
  }
  while (begin < count && !(x[begin] >= bar)) ++begin;
  return begin;
}

// Up to a vector of tempered logits, filled out with NaN.
DRAFTLINE_INLINE Floats load_tempered(const float* x, int count, float best, float temperature) {
  const Floats logit = load_first(x, count, kNan);
  return logit == best ? Floats{} : (logit - best) / temperature;
}

// gumbel(bits) < -log((bits + 0.5) / 2^32), and a float's bit pattern read as a fixed-point number
// is at most 127 more than its base-2 logarithm. So no logarithm is needed.
inline void bound_scores(const float* x, int count, float best, float temperature, uint64_t key,
                         float* bounds) {
  constexpr int kStretch = 256;
  constexpr float kLog2 = 0.7F;  // with room for rounding
  for (int stretch = 0; stretch < count; stretch += kStretch) {
    uint32_t bits[kStretch];
    for (int i = 0; i < kStretch; ++i) bits[i] = noise_bits(key, stretch + i);
    for (int i = stretch; i < std::min(stretch + kStretch, count); i += kLanes) {
      const Floats half = to_floats(Ints(load<Words>(&bits[i - stretch]) >> 1)) + 0.25F;
      const Floats noise = (127 + 31.01F - to_floats(Ints(half)) * 0x1p-23F) * kLog2;
      store_first(bounds + i, count - i,
                  load_tempered(x + i, count - i, best, temperature) + noise);
    }
  }
}

inline double softmax_weights(const float* x, int count, float best, float temperature,
                              float* weights) {
  constexpr int kStretch = 256;  // summed as floats; any longer and small weights would be lost
  double total = 0;
  for (int stretch = 0; stretch < count; stretch += kStretch) {
    Floats sum{};
    for (int i = stretch; i < std::min(stretch + kStretch, count); i += kLanes) {
      const Floats score = load_tempered(x + i, count - i, best, temperature);
      const Floats weight = exponential(larger(score, splat(-kInfinity)));
      store_first(weights + i, count - i, weight);
      sum += weight;
    }
    total += fold(sum, plus)[0];
  }
  return total;
}

}  // namespace
}  // namespace draftline::cpu
