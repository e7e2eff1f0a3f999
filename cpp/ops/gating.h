// The activation of a gated MLP: SwiGLU, GeGLU and their clamped forms.
#pragma once

#include <cmath>

namespace draftline {

// How a gate g and a value u combine: with g = min(g, limit) and u clamped to +-limit, the result
// is g * logistic(g * (slope + cubic * g^2)) * (u + offset). The default is SiLU.
struct GluActivation {
  float slope = 1;
  float cubic = 0;
  float limit = INFINITY;
  float offset = 0;
};

// GELU's tanh approximation, since (1 + tanh(y)) / 2 = logistic(2y).
inline constexpr GluActivation kGelu{1.59576912F, 1.59576912F * 0.044715F};

}  // namespace draftline
