// Kernels that pass over one row of floats.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

inline void normalize(const float* x, int width, const Norm& norm, float* out) {
  Floats squares[kParts] = {};
  for (int i = 0; i < width; i += kPanel) {
    DRAFTLINE_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const auto value = load<Floats>(x + i + p * kLanes);
      squares[p] = fused(value, value, squares[p]);
    }
  }
  for (int p = 1; p < kParts; ++p) squares[0] += squares[p];
  const float mean = fold(squares[0], plus)[0] / static_cast<float>(width);
  const float scale = 1 / std::sqrt(mean + norm.epsilon);
  const float* weight = norm.weight;
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, load<Floats>(x + i) * scale * load<Floats>(weight + i));
  }
}

inline void to_finite_halves(const float* x, int width, uint16_t* out) {
  const Floats limit = splat(65504.0F);
  for (int i = 0; i < width; i += kLanes) {
    store_halves(out + i, smaller(larger(load<Floats>(x + i), -limit), limit));
  }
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

inline double weigh(const float* x, int count, float best, float temperature, float* weights) {
  constexpr int kStretch = 256;  // summed as floats; any longer and small weights would be lost
  double total = 0;
  for (int stretch = 0; stretch < count; stretch += kStretch) {
    Floats sum{};
    for (int i = stretch; i < std::min(stretch + kStretch, count); i += kLanes) {
      const Floats logit = load_first(x + i, count - i, std::numeric_limits<float>::quiet_NaN());
      const Floats score = logit == best ? Floats{} : (logit - best) / temperature;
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
