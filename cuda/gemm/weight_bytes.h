// The memory that a repacked matrix takes, known without a device.
#pragma once

#include <cstddef>

#include "core/portable.h"
#include "core/tensor.h"
#include "quant/stored_type.h"

namespace draftline {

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

// Tiles come in fours.
inline size_t cuda_tiles_bytes(const Tensor& matrix) {
  const size_t tiles =
      round_up<size_t>(matrix.rows(), 64) / 16 * ceil_div<size_t>(matrix.columns(), 128);
  return tiles * cuda_tile_bytes(matrix.type);
}

// Every row also has a scale.
inline size_t cuda_bytes(const Tensor& matrix) {
  return cuda_tiles_bytes(matrix) + round_up<size_t>(matrix.rows(), 64) * sizeof(float);
}

}  // namespace draftline
