// The memory that a matrix takes once it is loaded, known without a device.
#pragma once

#include <cstddef>

#include "core/dtype.h"
#include "core/tensor.h"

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

// The size of 16 rows by 128 columns on a GPU. cuda/gemm/weights.cu holds its formats to these.
constexpr int cuda_tile_bytes(DType type) {
  using enum DType;
  switch (stored_as(type)) {
    case IQ2_XXS:
      return 544;
    case Q2_K:
      return 704;
    case Q3_K:
      return type == Q3_K ? 896 : 912;
    case MXFP4:
      return 1088;
    case IQ4_XS:
      return 1120;
    case Q4_0:
    case NVFP4:
      return 1152;
    case IQ4_NL:
      return 1168;
    case Q4_K:
      return 1184;
    case Q4_1:
      return 1280;
    case Q5_0:
      return 1408;
    case Q5_K:
      return 1440;
    case Q5_1:
      return 1536;
    case Q6_K:
      return 1696;
    case Q8_0:
      return 2176;
    default:
      return 4096;
  }
}

// Padding included. The matrix must be of a supported type.
size_t cpu_bytes(const Tensor& matrix);
size_t cuda_bytes(const Tensor& matrix);

}  // namespace draftline
