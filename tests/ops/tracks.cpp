#include "tracks.h"

#include <algorithm>

namespace draftline::test {

Tracks::Tracks(Backend& backend, const std::vector<Track*>& tracks, int sequences, int positions)
    : backend_(backend),
      table_size_(ceil_div(positions, kPageSize) * tracks.size()),
      rows_(backend, kMaxRows),
      segments_(backend, kMaxRows) {
  // In reverse order, so that running off the end of a page does not find the next.
  std::vector<size_t> offsets(sequences * table_size_);
  size_t bytes = 0;
  for (size_t entry = offsets.size(); entry-- > 0;) {
    Track& track = *tracks[entry % tracks.size()];
    track.layer = static_cast<int>(entry % tracks.size());
    track.layers = static_cast<int>(tracks.size());
    offsets[entry] = bytes;
    bytes += track.page_bytes();
  }
  host_.assign(bytes, kJunk);
  device_ = to_device(backend, host_);
  std::vector<std::byte*> tables;
  for (const size_t offset : offsets) {
    host_tables_.push_back(host_.data() + offset);
    tables.push_back(device_.data() + offset);
  }
  device_tables_ = to_device(backend, tables);
}

std::byte* Tracks::row(const Track& track, int sequence, int index) {
  return track.row(host_tables_.data() + sequence * table_size_, index);
}

void Tracks::upload() { backend_.upload(device_.data(), host_.data(), host_.size()); }

void Tracks::download() {
  std::copy_n(static_cast<const std::byte*>(backend_.fetch(device_.data(), host_.size())),
              host_.size(), host_.begin());
}

Step Tracks::step(std::span<const Place> places) const {
  return upload_step(backend_, places, device_tables_.data(), table_size_, rows_.data(),
                     segments_.data());
}

}  // namespace draftline::test
