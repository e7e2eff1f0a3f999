// Which block format holds each GGUF type once it is loaded, on every back end.
#pragma once

#include "core/dtype.h"

namespace draftline {

// The type whose blocks hold `type` in memory. The rarer types are rewritten at load, without loss,
// as the smallest common one that fits their codes and scales; they keep their own levels.
constexpr DType stored_as(DType type) {
  using enum DType;
  switch (type) {
    case TQ1_0:
    case TQ2_0:
      return Q2_K;
    case IQ1_S:
    case IQ1_M:
    case IQ2_XS:
    case IQ2_S:
      return Q3_K;
    case IQ3_XXS:
    case IQ3_S:
      return IQ4_XS;
    default:
      return type;
  }
}

}  // namespace draftline
