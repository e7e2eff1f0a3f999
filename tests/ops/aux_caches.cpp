#include "aux_caches.h"

#include <algorithm>

namespace draftline::test {

AuxCaches::AuxCaches(Backend& backend, const std::vector<AuxCache*>& aux_caches, int sequences,
                     int positions)
    : backend_(backend),
      table_size_(ceil_div(positions, kPageSize) * aux_caches.size()),
      rows_(backend, kMaxRows),
      slices_(backend, kMaxRows) {
  // In reverse order, so that running off the end of a page does not find the next.
  std::vector<size_t> offsets(sequences * table_size_);
  size_t bytes = 0;
  for (size_t entry = offsets.size(); entry-- > 0;) {
    AuxCache& aux_cache = *aux_caches[entry % aux_caches.size()];
    aux_cache.table_column = static_cast<int>(entry % aux_caches.size());
    aux_cache.table_columns = static_cast<int>(aux_caches.size());
    offsets[entry] = bytes;
    bytes += aux_cache.page_bytes();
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

std::byte* AuxCaches::row(const AuxCache& aux_cache, int sequence, int index) {
  return aux_cache.row(host_tables_.data() + sequence * table_size_, index);
}

void AuxCaches::upload() { backend_.upload(device_.data(), host_.data(), host_.size()); }

void AuxCaches::download() {
  std::copy_n(static_cast<const std::byte*>(backend_.fetch(device_.data(), host_.size())),
              host_.size(), host_.begin());
}

ForwardBatch AuxCaches::batch(std::span<const Place> places) const {
  return upload_batch(backend_, places, device_tables_.data(), table_size_, rows_.data(),
                      slices_.data());
}

}  // namespace draftline::test
