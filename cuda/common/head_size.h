// The head sizes for which the attention kernels are compiled.
#pragma once

#include <string>
#include <type_traits>

#include "core/error.h"
#include "ops/batch.h"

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

// Calls visit() with the head size and the cache's type as compile-time constants.
template <typename Visit>
void dispatch_cache(const Attention& attention, Visit visit) {
  AttentionHeadSizes::dispatch(attention.head_size, [&](auto size) {
    if (attention.kv_type == KvType::Q8)
      return visit(size, std::integral_constant<KvType, KvType::Q8>{});
    visit(size, std::integral_constant<KvType, KvType::F16>{});
  });
}

template <int Size>
inline constexpr int kPadded = Size > 64 && Size < 128 ? 128 : Size;

}  // namespace draftline::cuda
