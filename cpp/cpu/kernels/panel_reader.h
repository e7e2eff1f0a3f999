// Walks a panel's blocks, and prefetches what comes after them.
#pragma once

#include "cpu/kernels/vector.h"

namespace draftline::cpu {
namespace {

// A panel is read once for each tile of rows. A lone tile prefetches just ahead of itself. Of
// several, only the first would wait for memory and leave it idle afterwards, so instead each
// fetches its share of the next panel.
template <size_t kBlockBytes, int kGroups>
class PanelReader {
 public:
  DRAFTLINE_INLINE PanelReader(const Stripes& weights, size_t panel, unsigned blocks, unsigned tile,
                               unsigned tiles)
      : weights_(weights),
        index_(panel * blocks),
        step_(kGroupBytes / tiles),
        ahead_(index_ * kBlockBytes / kStripes +
               (tiles == 1 ? kLead : (kBlockBytes + tile * kGroups * step_) * blocks / kStripes)) {}

  DRAFTLINE_INLINE const std::byte* next() { return weights_.block(index_++, kBlockBytes); }

  // To be called for every group of kGroup columns. Visits the stripes in turn.
  DRAFTLINE_INLINE void prefetch() {
    const std::byte* from = weights_.data + ahead_ + calls_ % kStripes * weights_.stripe_bytes +
                            calls_ / kStripes * step_;
    ++calls_;
    constexpr unsigned kHalf = round_up<unsigned>(kGroupBytes / 2, kCacheLine);
    DRAFTLINE_UNROLL
    for (unsigned at = 0; at < kHalf; at += kCacheLine) __builtin_prefetch(from + at);
    if (step_ <= kHalf) return;
    DRAFTLINE_UNROLL
    for (unsigned at = kHalf; at < kGroupBytes; at += kCacheLine) __builtin_prefetch(from + at);
  }

 private:
  static constexpr unsigned kGroupBytes = kBlockBytes / kGroups;
  static constexpr size_t kLead = kBlockBytes + 256;

  Stripes weights_;
  size_t index_;
  size_t step_;   // bytes for each call
  size_t ahead_;  // where in each stripe the prefetching starts
  size_t calls_ = 0;
};

}  // namespace
}  // namespace draftline::cpu
