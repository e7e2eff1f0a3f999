#include "cpu/memory.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "platform/system.h"

namespace draftline::cpu {
namespace {

// AddressSanitizer sees the ends only of blocks that come from malloc.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#elif defined(__has_feature)
constexpr bool kSanitized = __has_feature(address_sanitizer);
#else
constexpr bool kSanitized = false;
#endif

constexpr size_t kSmallestMapping = kSanitized ? size_t{8} << 20 : size_t{128} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kChunk = size_t{64} << 20;

[[noreturn]] void out_of_memory(size_t bytes) {
  fail(Fault::Device, "out of memory: cannot allocate ", bytes, " bytes");
}

}  // namespace

Memory allocate_zeroed(size_t bytes) {
  if (bytes < kSmallestMapping) {
    const size_t padded = round_up(std::max<size_t>(bytes, 1), kCacheLine);
    void* block = std::aligned_alloc(kCacheLine, padded);
    if (!block) out_of_memory(bytes);
    std::memset(block, 0, padded);
    return {static_cast<std::byte*>(block), [](std::byte* at) { std::free(at); }};
  }
  std::byte* block = map_pages(bytes);
  if (!block) out_of_memory(bytes);
  return {block, [bytes](std::byte* at) { unmap_pages(at, bytes); }};
}

std::shared_ptr<std::byte> WeightArena::allocate(size_t bytes) {
  if (kSanitized) return allocate_zeroed(bytes);
  bytes = round_up(bytes, kCacheLine);
  std::shared_ptr<std::byte> chunk = chunk_.lock();
  if (!chunk || bytes > left_) {
    left_ = std::max(bytes, kChunk);
    chunk_ = chunk = allocate_zeroed(left_ + kHugePage);
    next_ = chunk.get() + -reinterpret_cast<uintptr_t>(chunk.get()) % kHugePage;
    prefer_huge_pages(next_, left_);
  }
  std::shared_ptr<std::byte> block(chunk, next_);
  next_ += bytes;
  left_ -= bytes;
  return block;
}

}  // namespace draftline::cpu
