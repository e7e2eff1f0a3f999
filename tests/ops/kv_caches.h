// KV caches and forward batches, built by hand.
#pragma once

#include <span>
#include <vector>

#include "data.h"
#include "harness.h"

namespace draftline::test {

// A row of a batch. A negative sequence has no cache.
struct Place {
  int sequence;
  int position;
};

// `count` consecutive positions of each sequence, from its entry in `starts`.
std::vector<Place> places_from(const std::vector<int>& starts, int count);

// Adjacent rows of a sequence make a slice. The sequences' tables lie end to end.
ForwardBatch upload_batch(Backend& backend, std::span<const Place> places, PageTable tables,
                          size_t table_size, Row* device_rows, SequenceSlice* device_slices);

// One layer's pages for several sequences, and a batch over them. Pages start out full of junk,
// and other layers have none.
class KvCaches {
 public:
  KvCaches(const TestDevice& device, Backend& backend, const Attention& attention, int sequences,
           int positions);

  void fill_with_junk();
  // Nulls the sequence's pages that lie wholly before `position`.
  void drop_before(int sequence, int position);

  // Overwrites the previous batch's arrays.
  ForwardBatch batch(std::span<const Place> places);

  // [keys, values][kv_heads][head_size], as attention will see them
  Floats read(Place place);

 private:
  std::byte* page(int sequence, int index) const;
  size_t entry(int sequence, int index) const;

  Backend& backend_;
  Attention attention_;
  int pages_;  // of each sequence
  std::vector<uint16_t> junk_;
  Buffer<uint16_t> memory_;
  Buffer<std::byte*> tables_;
  Buffer<Row> rows_;
  Buffer<SequenceSlice> slices_;
};

}  // namespace draftline::test
