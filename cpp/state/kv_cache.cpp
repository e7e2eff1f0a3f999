#include "state/kv_cache.h"

#include <algorithm>
#include <utility>

namespace draftline {

KvCache::KvCache(Backend& backend, std::vector<Attention> layers, int capacity, int lookahead)
    : backend_(backend), layers_(std::move(layers)) {
  const int pages = ceil_div(capacity, kPageSize);
  device_table_ = Buffer<std::byte*>(backend, pages * layers_.size());
  for (const Attention& layer : layers_) {
    // A span of positions can touch one page more than its length needs.
    const int ring = layer.window > 0 ? ceil_div(layer.window + lookahead, kPageSize) + 1 : pages;
    auto group = std::ranges::find(groups_, layer.window,
                                   [](const Group& each) { return each.layers.front().window; });
    if (group == groups_.end()) group = groups_.insert(group, Group{.ring = ring});
    group->layers.push_back(layer);
    group->slot_bytes += layer.page_bytes();
  }
}

PageTable KvCache::prepare(int begin, int end) {
  const int end_page = ceil_div(end, kPageSize);
  table_.resize(std::max(table_.size(), end_page * layers_.size()));
  for (int page = begin / kPageSize; page < end_page; ++page) {
    for (Group& group : groups_) map(group, page);
  }
  if (first_stale_ < table_.size()) {
    backend_.upload(device_table_.data() + first_stale_, table_.data() + first_stale_,
                    (table_.size() - first_stale_) * sizeof(std::byte*));
    first_stale_ = table_.size();
  }
  return device_table_.data();
}

void KvCache::map(Group& group, int page) {
  const size_t slot = page % group.ring;
  while (group.slots.size() <= slot) {
    group.slots.push_back(backend_.allocate(group.slot_bytes));
    group.pages.push_back(-1);
  }
  const int evicted = std::exchange(group.pages[slot], page);
  if (evicted == page) return;
  if (evicted >= 0) {
    point(group, evicted, nullptr);
    if (evicted < page) group.first_valid = std::max(group.first_valid, (evicted + 1) * kPageSize);
  }
  point(group, page, group.slots[slot].get());
}

void KvCache::point(const Group& group, int page, std::byte* slot) {
  const size_t row = page * layers_.size();
  first_stale_ = std::min(first_stale_, row);
  for (const Attention& layer : group.layers) {
    table_[row + layer.layer] = slot;
    if (slot) slot += layer.page_bytes();
  }
}

int KvCache::rewind(int length) {
  int kept = length;
  for (const Group& group : groups_) {
    const int first_needed = group.layers.front().first_key(length);
    if (first_needed < group.first_valid) kept = std::min(kept, first_needed);
  }
  for (Group& group : groups_) group.first_valid = std::min(group.first_valid, kept);
  return kept;
}

void KvCache::clear() {
  for (Group& group : groups_) {
    group.slots.clear();
    group.pages.clear();
    group.first_valid = 0;
  }
  table_.clear();
  first_stale_ = 0;
}

size_t KvCache::bytes() const {
  size_t total = 0;
  for (const Group& group : groups_) total += group.slots.size() * group.slot_bytes;
  return total;
}

void KvCache::read(int length, std::vector<uint16_t>& out) const {
  for (const Attention& layer : layers_) {
    const size_t values = layer.page_bytes() / kPageSize / sizeof(uint16_t);
    for (int position = layer.first_key(length); position < length; ++position) {
      out.resize(out.size() + values);
      backend_.read_cache(layer, layer.page(table_.data(), position), position % kPageSize,
                          &out[out.size() - values]);
    }
  }
}

}  // namespace draftline
