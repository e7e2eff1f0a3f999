// One sequence's paged KV cache: page allocation, ring buffers for sliding windows, copy-on-write
// of shared pages, and the device's page table.
#include "cache/paged_cache.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <utility>

namespace draftline {
namespace {

constexpr size_t kColumnAlignment = 256;

// A span of positions can touch one page more than its length needs.
int pages_touched(int positions) { return ceil_div(positions, kPageSize) + 1; }

bool all_of_size(std::span<const Block> pages, size_t bytes) {
  return std::ranges::all_of(
      pages, [&](const Block& page) { return (page ? page->bytes() : 0) == bytes; });
}

}  // namespace

PagedCache::PagedCache(Backend& backend, PagePool pool, const StateLayout& layout, int capacity,
                       int lookahead)
    : backend_(backend),
      pool_(std::move(pool)),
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
    group->slot_bytes += round_up<size_t>(layer.page_bytes(), kColumnAlignment);
  };
  std::ranges::for_each(layout.cache, add);
  std::ranges::for_each(layout.aux_caches, add);
  std::ranges::sort(groups, {}, &LayerGroup::window);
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

// Each position is counted once, in the first group.
CacheSize PagedCache::page_size(const LayerGroup& group) const {
  return {static_cast<int64_t>(group.slot_bytes), &group == &groups_.front() ? kPageSize : 0};
}

PageTable PagedCache::prepare(int begin, int end) {
  for (int page = begin / kPageSize; page * kPageSize < end; ++page) {
    for (LayerGroup& group : groups_) map(group, page, std::max(begin - page * kPageSize, 0));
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
  const bool mapped =
      index >= 0 && ceil_div((index + 1) * cache.ratio, kPageSize) * columns_ <= table_.size();
  return mapped ? cache.row(table_.data(), index) : nullptr;
}

CacheSize PagedCache::growth(int begin, int end) const {
  CacheSize total;
  const int first = begin / kPageSize;
  for (const LayerGroup& group : groups_) {
    const int touched = std::min(ceil_div(end, kPageSize) - first, group.ring);
    int missing = std::max(touched, 0);
    for (int page = first; page < first + touched; ++page) {
      const size_t index = page % group.ring;
      if (index >= group.slots.size() && group.window == 0) break;
      const int row = std::max(begin - page * kPageSize, 0);
      if (index < group.slots.size() && group.slots[index].writable(page, row)) --missing;
    }
    const CacheSize each = pool_.charge(page_size(group));
    total += {missing * each.bytes, missing * each.tokens};
  }
  return total;
}

PagedCache::Slot& PagedCache::slot_of(LayerGroup& group, int page) {
  const size_t index = page % group.ring;
  if (group.slots.size() <= index) group.slots.resize(index + 1);
  return group.slots[index];
}

// Makes the page writable from `row` on, by copy-on-write if a snapshot has those rows.
void PagedCache::map(LayerGroup& group, int page, int row) {
  Slot& slot = slot_of(group, page);
  const int evicted = slot.page;
  if (!slot.writable(page, row)) {
    Block own = pool_.allocate(page_size(group));
    if (evicted == page && row > 0) backend_.copy(own->data(), slot.block->data(), own->bytes());
    place(group, {std::move(own), page});
  } else if (evicted != page) {
    place(group, {slot.block, page});
  } else {
    slot.shared_rows = std::min(slot.shared_rows, row);
  }
  if (evicted >= 0 && evicted < page) {
    group.first_valid = std::max(group.first_valid, (evicted + 1) * kPageSize);
  }
}

void PagedCache::place(LayerGroup& group, Slot slot) {
  table_.resize(std::max(table_.size(), (slot.page + 1) * columns_));
  Slot& old = slot_of(group, slot.page);
  if (old.page >= 0) set_table_row(group, old.page, nullptr);
  set_table_row(group, slot.page, slot.block->data());
  old = std::move(slot);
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

int PagedCache::first_in_windows(int position) const {
  return has_windows() ? first_visible(groups_.back().window, position) : position;
}

// The pages from `first_page` that hold positions below `end`, whose rows are read-only from now.
std::vector<Block> PagedCache::share(LayerGroup& group, int first_page, int end) {
  std::vector<Block> pages;
  for (int page = first_page; page * kPageSize < end; ++page) {
    Slot& slot = slot_of(group, page);
    slot.shared_rows = std::clamp(end - page * kPageSize, slot.shared_rows, kPageSize);
    pages.push_back(slot.block);
  }
  return pages;
}

void PagedCache::borrow(LayerGroup& group, std::span<const Block> pages, int first_page, int end) {
  for (int page = first_page; page * kPageSize < end; ++page) {
    place(group, {pages[page - first_page], page, kPageSize});
  }
}

std::vector<Block> PagedCache::share_full(int length) {
  if (has_full()) return share(groups_.front(), 0, length);
  return std::vector<Block>(ceil_div(length, kPageSize));
}

void PagedCache::restore_full(std::span<const Block> pages, int length) {
  if (has_full()) borrow(groups_.front(), pages, 0, length);
}

WindowPages PagedCache::share_windows(int first, int last) {
  WindowPages windows;
  for (LayerGroup& group : std::span(groups_).subspan(has_full() ? 1 : 0)) {
    windows.push_back(share(group, first_visible(group.window, first) / kPageSize, last));
  }
  return windows;
}

void PagedCache::restore_windows(const WindowPages& windows, int first, int position) {
  auto pages = windows.begin();
  for (LayerGroup& group : std::span(groups_).subspan(has_full() ? 1 : 0)) {
    group.first_valid = first_visible(group.window, first);
    borrow(group, *pages++, group.first_valid / kPageSize, position);
  }
}

void PagedCache::restart_windows(int position) {
  for (LayerGroup& group : groups_) group.first_valid = group.window > 0 ? position : 0;
}

bool PagedCache::matches_full(std::span<const Block> pages, int length) const {
  return std::ssize(pages) == ceil_div(length, kPageSize) &&
         all_of_size(pages, has_full() ? groups_.front().slot_bytes : 0);
}

bool PagedCache::matches_windows(const WindowPages& windows, int first, int last) const {
  const auto matches = [&](const LayerGroup& group, const std::vector<Block>& pages) {
    const int count = ceil_div(last, kPageSize) - first_visible(group.window, first) / kPageSize;
    return count <= std::min<int64_t>(std::ssize(pages), group.ring) &&
           all_of_size(pages, group.slot_bytes);
  };
  return std::ranges::equal(std::span(groups_).subspan(has_full() ? 1 : 0), windows, matches);
}

void PagedCache::clear() {
  for (LayerGroup& group : groups_) {
    group.slots.clear();
    group.first_valid = 0;
  }
  table_.clear();
  first_stale_ = 0;
}

size_t PagedCache::bytes(std::span<const WindowPages* const> checkpoints) const {
  std::unordered_set<const Allocation*> seen{nullptr};
  size_t total = 0;
  const auto add = [&](const Block& block) {
    if (seen.insert(block.get()).second) total += block->bytes();
  };
  for (const LayerGroup& group : groups_) std::ranges::for_each(group.slots, add, &Slot::block);
  for (const WindowPages* windows : checkpoints) {
    for (const std::vector<Block>& pages : *windows) std::ranges::for_each(pages, add);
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
