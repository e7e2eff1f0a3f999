// The head sizes for which the attention kernels are compiled.
#pragma once

#include <string>
#include <type_traits>

#include "core/error.h"

namespace draftline::cuda {

template <int... Sizes>
struct HeadSizes {
  // Why the kernels cannot take heads of this size; empty if they can.
  static std::string refusal(int size) {
    if (((size == Sizes) || ...)) return "";
    std::string list;
    for (const int each : {Sizes...}) list += concat(list.empty() ? "" : ", ", each);
    return concat("the head size is ", size, "; CUDA supports ", list);
  }

  // Calls visit() with the head size as a compile-time constant.
  template <typename Visit>
  static void dispatch(int size, Visit visit) {
    const bool found =
        ((size == Sizes && (visit(std::integral_constant<int, Sizes>{}), true)) || ...);
    if (!found) fail(Fault::Unsupported, refusal(size));
  }
};

// In registers and shared memory, a head is padded with zeros to a power of two.
using AttentionHeadSizes = HeadSizes<32, 64, 80, 96, 128, 256, 512>;
using LatentHeadSizes = HeadSizes<32, 64, 128, 256, 512>;

template <int Size>
inline constexpr int kPadded = Size > 64 && Size < 128 ? 128 : Size;

}  // namespace draftline::cuda
