#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "core/error.h"
#include "ops/backend.h"

namespace draftline {

// Gathers all that differs from one pass to the next, so that it reaches the device in one copy.
// Addresses depend only on the sizes put so far, which lets a captured graph be replayed.
class Mailbox {
 public:
  explicit Mailbox(Backend& backend) : backend_(backend), device_(backend, kCapacity) {
    host_.reserve(kCapacity);
  }

  void clear() { host_.clear(); }

  // Returns where the values will be on the device.
  template <typename T>
  T* put(const std::vector<T>& values) {
    const size_t offset = round_up(host_.size(), size_t{16});
    const auto bytes = std::as_bytes(std::span(values));
    if (offset + bytes.size() > kCapacity) fail(Fault::Argument, "a step has too many sequences");
    host_.resize(offset);
    host_.insert(host_.end(), bytes.begin(), bytes.end());
    return reinterpret_cast<T*>(device_.data() + offset);
  }

  // Lays the segments end to end, filling in their first rows.
  ForwardBatch put_batch(std::vector<SequenceSlice> slices) {
    std::vector<Row> rows;
    int longest = 0;
    for (SequenceSlice& slice : slices) {
      slice.first_row = static_cast<int32_t>(rows.size());
      longest = std::max(longest, slice.rows);
      for (int i = 0; i < slice.rows; ++i) rows.push_back({slice.pages, slice.position + i});
    }
    if (rows.size() > kMaxRows) fail(Fault::Argument, "a step holds at most ", kMaxRows, " rows");
    return {static_cast<int>(rows.size()), static_cast<int>(slices.size()), longest, put(rows),
            put(slices)};
  }

  void send() { backend_.upload(device_.data(), host_.data(), host_.size()); }

 private:
  static constexpr size_t kCapacity = size_t{128} << 10;

  Backend& backend_;
  Buffer<std::byte> device_;
  std::vector<std::byte> host_;
};

}  // namespace draftline
