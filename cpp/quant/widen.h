// The GGUF types that no kernel reads. The loader rewrites them, without loss, as one that does.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/dtype.h"

namespace draftline {

// Q4_0 for Q1_0 and Q2_0, F16 for F8_E4M3, and any other type itself.
DType widened_type(DType type);

// Whole blocks of one of those three types, as blocks of its widened_type().
std::vector<std::byte> widen(DType type, std::span<const std::byte> blocks);

}  // namespace draftline
