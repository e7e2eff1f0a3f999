// The head sizes for which the attention kernels are compiled.
#pragma once

#include <bit>
#include <type_traits>

#include "core/error.h"
#include "ops/backend.h"

namespace draftline::cuda {

inline constexpr int kMinHeadSize = 32;

// Why the kernels cannot take heads of this size; empty if they can.
inline std::string head_size_refusal(int size) {
  if (size >= kMinHeadSize && size <= kMaxHeadSize && std::has_single_bit<unsigned>(size))
    return "";
  return concat("the head size is ", size, "; CUDA supports 32, 64, 128, 256 and 512");
}

// Calls visit() with the head size as a compile-time constant.
template <int Size = kMinHeadSize, typename Visit>
void with_head_size(int size, Visit visit) {
  if (size == Size) return visit(std::integral_constant<int, Size>{});
  if constexpr (Size < kMaxHeadSize) {
    with_head_size<2 * Size>(size, visit);
  } else {
    fail(Fault::Unsupported, head_size_refusal(size));
  }
}

}  // namespace draftline::cuda
