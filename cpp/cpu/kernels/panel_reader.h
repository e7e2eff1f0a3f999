// Walks a panel's blocks, and prefetches what comes after them.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

// Visits the stripes in turn, moving `step` bytes along them with each round.
class StripeCursor {
 public:
  DRAFTLINE_INLINE StripeCursor(const Stripes& stripes, const std::byte* at, size_t step)
      : at_(reinterpret_cast<uintptr_t>(at)),
        last_stripe_(reinterpret_cast<uintptr_t>(stripes.data) +
                     (kStripes - 1) * stripes.stripe_bytes),
        across_(stripes.stripe_bytes),
        back_(step - (kStripes - 1) * stripes.stripe_bytes) {}

  DRAFTLINE_INLINE const std::byte* next() {
    const uintptr_t at = at_;
    at_ += at < last_stripe_ ? across_ : back_;
    return reinterpret_cast<const std::byte*>(at);  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  uintptr_t at_;  // not a pointer, because prefetching runs off the end of the matrix
  uintptr_t last_stripe_;
  size_t across_;
  size_t back_;
};

// A panel is read once for each tile of rows. A single tile prefetches just ahead of its own reads.
// With several tiles that would leave memory idle after the first, so each prefetches its share of
// the next panel instead.
template <size_t kBlockBytes, int kGroups>
class PanelReader {
 public:
  DRAFTLINE_INLINE PanelReader(const Stripes& weights, size_t panel, unsigned blocks, unsigned tile,
                               unsigned tiles)
      : step_(kGroupBytes / tiles),
        blocks_(weights, weights.block(panel * blocks, kBlockBytes), kBlockBytes),
        ahead_(weights,
               weights.data + panel * blocks * kBlockBytes / kStripes + kBlockBytes +
                   (tiles == 1 ? 0 : (kBlockBytes + tile * kGroups * step_) * blocks / kStripes),
               step_) {}

  DRAFTLINE_INLINE const std::byte* next() { return blocks_.next(); }

  // To be called kGroups times for each block.
  DRAFTLINE_INLINE void prefetch() {
    constexpr unsigned kHalf = round_up<unsigned>(kGroupBytes / 2, kCacheLine);
    const std::byte* from = ahead_.next();
    DRAFTLINE_UNROLL
    for (unsigned at = 0; at < kHalf; at += kCacheLine) __builtin_prefetch(from + at);
    if (step_ <= kHalf) return;
    DRAFTLINE_UNROLL
    for (unsigned at = kHalf; at < kGroupBytes; at += kCacheLine) __builtin_prefetch(from + at);
  }

 private:
  static constexpr unsigned kGroupBytes = kBlockBytes / kGroups;

  size_t step_;  // bytes for each call
  StripeCursor blocks_;
  StripeCursor ahead_;
};

}  // namespace
}  // namespace draftline::cpu
