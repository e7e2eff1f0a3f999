#include "cache/paged_cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace draftline {
namespace {

constexpr size_t kColumnAlignment = 256;

// A span of positions can touch one page more than its length needs.
int pages_touched(int positions) { return ceil_div(positions, kPageSize) + 1; }

}  // namespace

PagedCache::PagedCache(Backend& backend, const StateLayout& layout, int capacity, int lookahead)
    : backend_(backend),
      layout_(layout),
      columns_(layout.cache.size() + layout.aux_caches.size()),
      groups_(groups_of(layout, capacity, lookahead)),
      device_table_(backend, std::max<size_t>(ceil_div(capacity, kPageSize) * columns_, 1)) {}

std::vector<PagedCache::LayerGroup> PagedCache::groups_of(const StateLayout& layout, int capacity,
                                                          int lookahead) {
  std::vector<LayerGroup> groups;
  const auto add = [&](const auto& layer) {
    auto group = std::ranges::find(groups, layer.window, &LayerGroup::window);
    if (group == groups.end()) {
      const int ring = layer.window > 0 ? pages_touched(layer.window + lookahead)
                                        : ceil_div(capacity, kPageSize);
      group = groups.insert(group, LayerGroup{.window = layer.window, .ring = ring});
    }
    group->columns.push_back({layer.table_column, group->slot_bytes});
    group->slot_bytes +=
        (layer.page_bytes() + kColumnAlignment - 1) / kColumnAlignment * kColumnAlignment;
  };
  std::ranges::for_each(layout.cache, add);
  std::ranges::for_each(layout.aux_caches, add);
  return groups;
}

size_t PagedCache::max_bytes(const StateLayout& layout, int length, int lookahead, int snapshots) {
  size_t total = 0;
  for (const LayerGroup& group : groups_of(layout, length, lookahead)) {
    const int slots = group.ring + snapshots * pages_touched(group.window);
    total += std::min(slots, ceil_div(length, kPageSize)) * group.slot_bytes;
  }
  return total;
}

PageTable PagedCache::prepare(int begin, int end) {
  const int end_page = ceil_div(end, kPageSize);
  mapped_pages_ = std::max(mapped_pages_, end_page);
  table_.resize(mapped_pages_ * columns_);
  for (int page = begin / kPageSize; page < end_page; ++page) {
    for (LayerGroup& group : groups_) map(group, page);
  }
  if (first_stale_ < table_.size()) {
    backend_.upload(device_table_.data() + first_stale_, table_.data() + first_stale_,
                    (table_.size() - first_stale_) * sizeof(std::byte*));
    first_stale_ = table_.size();
  }
  return device_table_.data();
}

std::byte* PagedCache::aux_row(int aux_cache, int index) const {
  const AuxCache& cache = layout_.aux_caches[aux_cache];
  const bool mapped = index >= 0 && (index + 1) * cache.ratio <= mapped_pages_ * kPageSize;
  return mapped ? cache.row(table_.data(), index) : nullptr;
}

void PagedCache::map(LayerGroup& group, int page) {
  const size_t index = page % group.ring;
  if (group.slots.size() <= index) group.slots.resize(index + 1);
  const Slot& old = group.slots[index];
  if (old.page == page) return;
  const int evicted = old.page;
  if (old.memory.use_count() == 1) {
    place(group, {old.memory, page});
  } else {
    place(group, {backend_.allocate(group.slot_bytes), page});
  }
  if (evicted >= 0 && evicted < page) {
    group.first_valid = std::max(group.first_valid, (evicted + 1) * kPageSize);
  }
}

void PagedCache::place(LayerGroup& group, Slot slot) {
  const Slot old = std::exchange(group.slots[slot.page % group.ring], slot);
  if (old.page >= 0) set_table_row(group, old.page, nullptr);
  set_table_row(group, slot.page, slot.memory.get());
  std::erase_if(group.retired,
                [&](const auto& each) { return each.expired() || each.lock() == slot.memory; });
  if (old.memory != slot.memory && old.memory.use_count() > 1) group.retired.push_back(old.memory);
}

void PagedCache::set_table_row(const LayerGroup& group, int page, std::byte* memory) {
  const size_t row = page * columns_;
  first_stale_ = std::min(first_stale_, row);
  for (const auto& [index, offset] : group.columns) {
    table_[row + index] = memory ? memory + offset : nullptr;
  }
}

bool PagedCache::can_resume(int position) const {
  return std::ranges::all_of(groups_, [&](const LayerGroup& group) {
    return first_visible(group.window, position) >= group.first_valid;
  });
}

int PagedCache::reopen(int length) {
  int kept = length;
  for (const LayerGroup& group : groups_) {
    const int first_needed = first_visible(group.window, length);
    if (first_needed < group.first_valid) kept = std::min(kept, first_needed);
  }
  for (LayerGroup& group : groups_) group.first_valid = std::min(group.first_valid, kept);
  return kept;
}

PagedCache::Snapshot PagedCache::snapshot(int position) const {
  Snapshot snapshot;
  for (const LayerGroup& group : groups_) {
    std::vector<Slot>& slots = snapshot.emplace_back();
    if (group.window == 0) continue;
    for (int page = first_visible(group.window, position) / kPageSize; page * kPageSize < position;
         ++page) {
      slots.push_back(group.slots[page % group.ring]);
    }
  }
  return snapshot;
}

void PagedCache::restore(const Snapshot& snapshot, int position) {
  for (size_t i = 0; i < snapshot.size(); ++i) {
    for (const Slot& slot : snapshot[i]) place(groups_[i], slot);
  }
  for (LayerGroup& group : groups_) group.first_valid = first_visible(group.window, position);
}

void PagedCache::clear() {
  for (LayerGroup& group : groups_) {
    group.slots.clear();
    group.retired.clear();
    group.first_valid = 0;
  }
  mapped_pages_ = 0;
  table_.clear();
  first_stale_ = 0;
}

size_t PagedCache::bytes() const {
  size_t total = 0;
  for (const LayerGroup& group : groups_) {
    const auto retired =
        std::ranges::count_if(group.retired, [](const auto& each) { return !each.expired(); });
    total += (group.slots.size() + retired) * group.slot_bytes;
  }
  return total;
}

void PagedCache::read(int length, std::vector<uint16_t>& out) const {
  const auto grow = [&](size_t bytes) {
    const size_t start = out.size();
    out.resize(start + bytes / sizeof(uint16_t));
    return &out[start];
  };
  for (const Attention& layer : layout_.cache) {
    for (int position = layer.first_key(length); position < length; ++position) {
      backend_.read_cache(layer, layer.page(table_.data(), position), position % kPageSize,
                          grow(layer.page_bytes() / kPageSize));
    }
  }
  for (const AuxCache& aux_cache : layout_.aux_caches) {
    for (int index = first_visible(aux_cache.window, length) / aux_cache.ratio;
         index < length / aux_cache.ratio; ++index) {
      const void* row = backend_.fetch(aux_cache.row(table_.data(), index), aux_cache.row_bytes);
      std::memcpy(grow(aux_cache.row_bytes), row, aux_cache.row_bytes);
    }
  }
}

}  // namespace draftline
