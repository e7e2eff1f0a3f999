// Encoders for Q4_K, Q5_K and Q6_K. Their bytes do not depend on the instruction set.
#pragma once

#include <cstddef>
#include <span>

#include "core/dtype.h"

namespace draftline {

// Writes a block to `blocks` for every 256 `values`, which must be finite and within F16's range.
// `values` is [rows, columns], and `importance` [columns] weights each column's squared error.
void encode_k_quant(DType type, std::span<const float> values, std::span<const float> importance,
                    std::span<std::byte> blocks);

}  // namespace draftline
