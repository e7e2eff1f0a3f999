// Kernels that pass over one row of floats.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

// numerator / sqrt(squares), or NaN if the squares overflowed: a scale of 0 would hide that.
inline float over_root(float numerator, float squares) {
  return squares < kInfinity ? numerator / std::sqrt(squares) : kNan;
}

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
  const float scale = over_root(1, mean + norm.epsilon);
  const float* weight = norm.weight;
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, load<Floats>(x + i) * scale * load<Floats>(weight + i));
  }
}

}  // namespace
}  // namespace draftline::cpu
