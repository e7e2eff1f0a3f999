// The pages of several tracks for several sequences, and steps over them.
#pragma once

#include <span>
#include <vector>

#include "data.h"
#include "steps.h"

namespace draftline::test {

// The host works on a copy of the pages, which start out full of junk.
class Tracks {
 public:
  static constexpr std::byte kJunk{0xff};  // makes NaN

  // Gives each track its place in the page table.
  Tracks(Backend& backend, const std::vector<Track*>& tracks, int sequences, int positions);

  std::byte* row(const Track& track, int sequence, int index);
  void upload();
  void download();

  // Overwrites the previous step's arrays.
  Step step(std::span<const Place> places) const;

 private:
  Backend& backend_;
  size_t table_size_;
  std::vector<std::byte> host_;
  std::vector<std::byte*> host_tables_;
  Buffer<std::byte> device_;
  Buffer<std::byte*> device_tables_;
  Buffer<Row> rows_;
  Buffer<Segment> segments_;
};

}  // namespace draftline::test
