#pragma once

#include <type_traits>

#include "core/error.h"

namespace draftline::cuda {

// Calls visit with the head size as a compile-time constant.
template <int Size = 32, typename Visit>
void with_head_size(int size, Visit visit) {
  if (size == Size) return visit(std::integral_constant<int, Size>{});
  if constexpr (Size < 512) {
    with_head_size<2 * Size>(size, visit);
  } else {
    fail(Fault::Unsupported, "the head size is ", size, "; CUDA supports 32, 64, 128, 256 and 512");
  }
}

}  // namespace draftline::cuda
