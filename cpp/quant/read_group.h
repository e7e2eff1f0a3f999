// Reads any quantized type. The codebooks are expanded while this compiles, so few files include
// it.
#pragma once

#include "quant/codebook_blocks.h"
#include "quant/scalar_blocks.h"

namespace draftline {

// Weights 32 * index to 32 * index + 31 of a row.
DRAFTLINE_SHARED Group read_group(DType type, const std::byte* row, int64_t index) {
  using enum DType;
  using namespace blocks;
  const auto* bytes = reinterpret_cast<const uint8_t*>(row);
  switch (type) {
    case Q4_0:
    case Q4_1:
    case Q5_0:
    case Q5_1:
    case IQ4_NL:
      return read_small(bytes, index, type == Q4_1 || type == Q5_1, type == Q5_0 || type == Q5_1);
    case Q4_K:
    case Q5_K:
      return read_k(bytes, index, type == Q5_K);
    case Q8_0:
      return read_q8_0(bytes, index);
    case Q2_K:
      return read_q2_k(bytes, index);
    case Q3_K:
      return read_q3_k(bytes, index);
    case Q6_K:
      return read_q6_k(bytes, index);
    case IQ1_S:
      return read_iq1_s(bytes, index);
    case IQ1_M:
      return read_iq1_m(bytes, index);
    case IQ2_XXS:
      return read_iq2_xxs(bytes, index);
    case IQ2_XS:
      return read_iq2_xs(bytes, index);
    case IQ2_S:
      return read_iq2_s(bytes, index);
    case IQ3_XXS:
      return read_iq3_xxs(bytes, index);
    case IQ3_S:
      return read_iq3_s(bytes, index);
    case IQ4_XS:
      return read_iq4_xs(bytes, index);
    case TQ1_0:
      return read_tq1_0(bytes, index);
    case TQ2_0:
      return read_tq2_0(bytes, index);
    case MXFP4:
      return read_mxfp4(bytes, index);
    case NVFP4:
      return read_nvfp4(bytes, index);
    case F32:
    case F16:
    case BF16:
      break;
  }
  return {};
}

}  // namespace draftline
