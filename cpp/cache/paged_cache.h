#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/layout.h"

namespace draftline {

// One sequence's keys, values and auxiliary caches for one model, addressed by absolute position
// through a page table. It keeps no length: a rejected row is simply overwritten later. Pages are
// allocated as positions are reached, and a layer with a window reuses those that have left it.
class PagedCache {
 public:
  // One page of every layer that has a given window.
  struct Slot {
    std::shared_ptr<std::byte> memory;
    int page = -1;
  };
  // The pages in each sliding window at some position. They are shared and not copied: a ring
  // buffer allocates a new page rather than overwrite one that a snapshot holds.
  using Snapshot = std::vector<std::vector<Slot>>;

  // Positions stay below `capacity`, and are written at most `lookahead` past the committed ones.
  PagedCache(Backend& backend, const StateLayout& layout, int capacity, int lookahead);

  static int first_visible(int window, int position) {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  static size_t max_bytes(const StateLayout& layout, int length, int lookahead, int snapshots);

  // Maps positions [begin, end) for writing. Windows keep only the last of a longer range than the
  // lookahead.
  PageTable prepare(int begin, int end);
  PageTable pages() const { return device_table_.data(); }
  // The device address of row `index` of an AuxCache; null if its page is not mapped.
  std::byte* aux_row(int aux_cache, int index) const;

  // Whether the sliding windows still have all that a row at `position` sees.
  bool can_resume(int position) const;
  // For a cache whose rows do not depend on each other: goes back to `length` positions and returns
  // how many may be kept. The caller writes the rest anew.
  int reopen(int length);

  // It needs can_resume(position), and is good until an earlier position is written.
  Snapshot snapshot(int position) const;
  // An empty snapshot stands for position 0.
  void restore(const Snapshot& snapshot, int position);

  // Frees every page.
  void clear();

  // Includes the pages that only snapshots have.
  size_t bytes() const;
  // How many positions have been mapped since it was last cleared.
  int extent() const { return mapped_pages_ * kPageSize; }

  // Appends all that a row at position `length` could see, as StateLayout::parts lists it.
  void read(int length, std::vector<uint16_t>& out) const;

 private:
  struct Column {
    int index;      // in the table
    size_t offset;  // in a slot
  };
  // The layers with one window.
  struct LayerGroup {
    int window = 0;
    std::vector<Column> columns;
    size_t slot_bytes = 0;
    int ring = 0;  // the number of slots; page p lives in slot p % ring
    std::vector<Slot> slots;
    std::vector<std::weak_ptr<std::byte>>
        retired;          // pages that left the ring but live in snapshots
    int first_valid = 0;  // positions below this were dropped
  };

  static std::vector<LayerGroup> groups_of(const StateLayout& layout, int capacity, int lookahead);
  void map(LayerGroup& group, int page);
  void place(LayerGroup& group, Slot slot);
  void set_table_row(const LayerGroup& group, int page, std::byte* memory);

  Backend& backend_;
  const StateLayout& layout_;
  size_t columns_;
  std::vector<LayerGroup> groups_;
  int mapped_pages_ = 0;
  std::vector<std::byte*> table_;  // the host's copy, as far as pages have been mapped
  size_t first_stale_ = 0;         // entries from here on differ on the device
  Buffer<std::byte*> device_table_;
};

}  // namespace draftline
