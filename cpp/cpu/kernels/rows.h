// Kernels that pass over one row of floats.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

inline void rms_norm(const float* x, int width, const RmsNorm& norm, float* out) {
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

}  // namespace
}  // namespace draftline::cpu
