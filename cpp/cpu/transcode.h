#pragma once

#include <cstddef>

#include "core/dtype.h"

namespace draftline::cpu {

// Writes block `index` of a row of `type` as a block of stored_as(type), which must differ.
void transcode_block(DType type, const std::byte* row, size_t index, std::byte* out);

}  // namespace draftline::cpu
