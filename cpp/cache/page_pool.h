// The device memory of caches, in reference-counted blocks whose bytes are counted once, however
// many sequences and snapshots share them.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "ops/device.h"

namespace draftline {

struct CacheSize {
  int64_t bytes = 0;
  int64_t tokens = 0;  // the positions that the target's pages have room for

  CacheSize& operator+=(CacheSize other) {
    bytes += other.bytes;
    tokens += other.tokens;
    return *this;
  }
  friend CacheSize operator+(CacheSize a, CacheSize b) { return a += b; }
  friend CacheSize operator-(CacheSize a, CacheSize b) { return a += {-b.bytes, -b.tokens}; }
  bool fits(CacheSize limit) const { return bytes <= limit.bytes && tokens <= limit.tokens; }
};

// One page of a group of layers, or a sequence's recurrent state. Freeing it touches the device, so
// the last reference must go while the engine is locked.
class Allocation {
 public:
  Allocation(Memory memory, CacheSize size, std::shared_ptr<CacheSize> total)
      : memory_(std::move(memory)), size_(size), total_(std::move(total)) {
    *total_ += size_;
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { *total_ = *total_ - size_; }

  std::byte* data() const { return memory_.get(); }
  size_t bytes() const { return static_cast<size_t>(size_.bytes); }
  CacheSize size() const { return size_; }

 private:
  Memory memory_;
  CacheSize size_;
  std::shared_ptr<CacheSize> total_;
};

using Block = std::shared_ptr<const Allocation>;

// Copies of a pool share its count. It sets no limit: the scheduler makes room before each step.
class PagePool {
 public:
  explicit PagePool(Device& device) : device_(&device) {}

  // For a draft model, whose pages hold the same tokens as the target's.
  PagePool without_tokens() const {
    PagePool pool = *this;
    pool.counts_tokens_ = false;
    return pool;
  }

  Block allocate(CacheSize size) const {
    size = charge(size);
    return std::make_shared<Allocation>(device_->allocate(static_cast<size_t>(size.bytes)), size,
                                        used_);
  }
  // What allocate(size) would add to used().
  CacheSize charge(CacheSize size) const { return {size.bytes, counts_tokens_ ? size.tokens : 0}; }
  CacheSize used() const { return *used_; }

 private:
  Device* device_;
  bool counts_tokens_ = true;
  std::shared_ptr<CacheSize> used_ = std::make_shared<CacheSize>();
};

}  // namespace draftline
