// The pages of several AuxCaches for several sequences, and batches over them.
#pragma once

#include <span>
#include <vector>

#include "data.h"
#include "kv_caches.h"

namespace draftline::test {

// The host works on a copy of the pages, which start out full of junk.
class AuxCaches {
 public:
  static constexpr std::byte kJunk{0xff};  // makes NaN

  // Gives each cache its place in the page table.
  AuxCaches(Backend& backend, const std::vector<AuxCache*>& aux_caches, int sequences,
            int positions);

  std::byte* row(const AuxCache& aux_cache, int sequence, int index);
  void upload();
  void download();

  // Overwrites the previous batch's arrays.
  ForwardBatch batch(std::span<const Place> places) const;

 private:
  Backend& backend_;
  size_t table_size_;
  std::vector<std::byte> host_;
  std::vector<std::byte*> host_tables_;
  Buffer<std::byte> device_;
  Buffer<std::byte*> device_tables_;
  Buffer<Row> rows_;
  Buffer<SequenceSlice> slices_;
};

}  // namespace draftline::test
