// Host memory for the CPU back end: aligned blocks, scratch space and huge pages for weights.
#pragma once

#include <cstddef>
#include <memory>

#include "ops/backend.h"

namespace draftline::cpu {

inline constexpr size_t kCacheLine = 64;

// Zero-filled and aligned to a cache line. A large block takes up room only where it is touched.
Memory allocate_zeroed(size_t bytes);

// Working space that grows on demand, and loses its contents when it does.
class Scratch {
 public:
  template <typename T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) {
      memory_ = allocate_zeroed(2 * count * sizeof(T));
      bytes_ = 2 * count * sizeof(T);
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  Memory memory_;
  size_t bytes_ = 0;
};

// Lays weights end to end in huge pages, which a small model's matrices could not fill singly.
// A chunk goes back to the system with the last weight in it.
class WeightArena {
 public:
  std::shared_ptr<std::byte> allocate(size_t bytes);

 private:
  std::weak_ptr<std::byte> chunk_;
  std::byte* next_ = nullptr;
  size_t left_ = 0;
};

}  // namespace draftline::cpu
