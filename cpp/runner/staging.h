#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/error.h"
#include "ops/batch.h"
#include "ops/device.h"

namespace draftline {

// The static input buffer of CUDA graphs. Everything that differs between two launches of a graph
// is gathered here on the host, and reaches the device in one copy.
//
// It also builds the graph's cache key. An array's address and the launch shapes over it follow
// from the sizes staged, so each size joins the key by itself. Any other host value that an op call
// depends on must go through add_to_key().
class StagingBuffer {
 public:
  StagingBuffer(Device& device, int max_rows)
      : device_(device), max_rows_(max_rows), memory_(device, capacity()) {
    host_.reserve(capacity());
  }

  void clear() { host_.clear(), key_.clear(); }
  void add_to_key(int value) { key_.push_back(value); }
  const GraphKey& key() const { return key_; }

  // Returns the device address that the values will have after upload().
  template <typename T>
  T* put(const std::vector<T>& values) {
    const size_t offset = round_up(host_.size(), size_t{16});
    const auto bytes = std::as_bytes(std::span(values));
    if (offset + bytes.size() > capacity()) fail(Fault::Argument, "a step has too many sequences");
    host_.resize(offset);
    host_.insert(host_.end(), bytes.begin(), bytes.end());
    add_to_key(static_cast<int>(bytes.size()));
    return reinterpret_cast<T*>(memory_.data() + offset);
  }

  // Lays the slices end to end. The batch's longest_slice is at least `longest`: a loose bound lets
  // batches of different splits share a graph.
  ForwardBatch put_batch(std::vector<SequenceSlice> slices, int longest = 0) {
    std::vector<Row> rows;
    for (SequenceSlice& slice : slices) {
      slice.first_row = static_cast<int32_t>(rows.size());
      longest = std::max(longest, slice.rows);
      for (int i = 0; i < slice.rows; ++i) rows.push_back({slice.pages, slice.position + i});
    }
    if (std::ssize(rows) > max_rows_)
      fail(Fault::Argument, "a step holds at most ", max_rows_, " rows");
    add_to_key(longest);
    return {static_cast<int>(rows.size()), static_cast<int>(slices.size()), longest, put(rows),
            put(slices)};
  }

  // What has been staged, as it lies on the device.
  std::byte* data() const { return memory_.data(); }
  size_t size() const { return host_.size(); }

  void upload() { device_.upload(memory_.data(), host_.data(), host_.size()); }

 private:
  size_t capacity() const { return size_t{256} * max_rows_; }

  Device& device_;
  int max_rows_;
  Buffer<std::byte> memory_;
  std::vector<std::byte> host_;
  GraphKey key_;
};

// A host copy of the staged arrays from `begin` to `end`, made in one transfer. Calling it with a
// device address gives the host's. It is valid until the next call on the device.
class Readback {
 public:
  Readback(Device& device, const void* begin, const void* end,
           const std::function<void()>& meanwhile = {})
      : begin_(static_cast<const std::byte*>(begin)),
        host_(static_cast<const std::byte*>(
            device.fetch(begin, static_cast<const std::byte*>(end) - begin_, meanwhile))) {}

  template <typename T>
  const T* operator()(const T* address) const {
    const auto offset = reinterpret_cast<const std::byte*>(address) - begin_;
    return reinterpret_cast<const T*>(host_ + offset);
  }

 private:
  const std::byte* begin_;
  const std::byte* host_;
};

}  // namespace draftline
