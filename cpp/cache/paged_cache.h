#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "cache/layout.h"
#include "cache/snapshot.h"

namespace draftline {

// One sequence's keys, values and auxiliary caches for one model, addressed by absolute position
// through a page table. It keeps no length: a rejected row is simply overwritten later. Pages are
// allocated as positions are reached, and a layer with a window reuses those that have left it.
//
// Snapshots share its pages. Rows that a snapshot covers are never overwritten: their page is
// copied first, and a ring buffer allocates a new page in place of a shared one.
class PagedCache {
 public:
  // Positions stay below `capacity`, and are written at most `lookahead` past the committed ones.
  PagedCache(Backend& backend, PagePool pool, const StateLayout& layout, int capacity,
             int lookahead);

  static int first_visible(int window, int position) {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  static size_t max_bytes(const StateLayout& layout, int length, int lookahead, int snapshots);

  void use_pool(PagePool pool) { pool_ = std::move(pool); }

  // Maps positions [begin, end) for writing. Windows keep only the last of a longer range than the
  // lookahead.
  PageTable prepare(int begin, int end);
  // The device address of row `index` of an AuxCache; null if its page is not mapped.
  std::byte* aux_row(int aux_cache, int index) const;
  // What prepare(begin, end) would add to the pool.
  CacheSize growth(int begin, int end) const;

  bool has_windows() const { return !groups_.empty() && groups_.back().window > 0; }
  // Whether the sliding windows still have all that a row at `position` sees.
  bool can_resume(int position) const;
  // The earliest position that a row at `position` sees through any sliding window.
  int first_in_windows(int position) const;

  // The pages of the layers with full attention, for positions below `length`.
  std::vector<Block> share_full(int length);
  void restore_full(std::span<const Block> pages, int length);
  // What the windows need to resume at any position from `first`, which can_resume(), to `last`.
  WindowPages share_windows(int first, int last);
  void restore_windows(const WindowPages& windows, int first, int position);
  // Empties the windows, which are then written from `position` on.
  void restart_windows(int position);
  // Whether pages from a file have the numbers and sizes that the restore functions rely on.
  bool matches_full(std::span<const Block> pages, int length) const;
  bool matches_windows(const WindowPages& windows, int first, int last) const;

  // Lets go of every page.
  void clear();

  // Of its own pages and those of some checkpoints, each counted once.
  size_t bytes(std::span<const WindowPages* const> checkpoints) const;

  // Appends all that a row at position `length` could see, as StateLayout::parts lists it.
  void read(int length, std::vector<uint16_t>& out) const;

 private:
  // One page of every layer that has a given window.
  struct Slot {
    Block block;
    int page = -1;
    // Other holders of the block may read this many rows. Only the cache that allocated it may go
    // on writing after them, so a borrowed page has kPageSize here.
    int shared_rows = 0;

    bool writable(int wanted, int row) const {
      return block.use_count() == 1 || (page == wanted && row >= shared_rows);
    }
  };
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
    int first_valid = 0;  // positions below this were dropped
  };

  static std::vector<LayerGroup> groups_of(const StateLayout& layout, int capacity, int lookahead);
  static Slot& slot_of(LayerGroup& group, int page);
  static std::vector<Block> share(LayerGroup& group, int first_page, int end);
  bool has_full() const { return !groups_.empty() && groups_.front().window == 0; }
  CacheSize page_size(const LayerGroup& group) const;
  void map(LayerGroup& group, int page, int row);
  void borrow(LayerGroup& group, std::span<const Block> pages, int first_page, int end);
  void place(LayerGroup& group, Slot slot);
  void set_table_row(const LayerGroup& group, int page, std::byte* memory);

  Backend& backend_;
  PagePool pool_;
  const StateLayout& layout_;
  size_t columns_;
  std::vector<LayerGroup> groups_;  // by window, so that full attention comes first
  std::vector<std::byte*> table_;   // the host's copy, as far as pages have been mapped
  size_t first_stale_ = 0;          // entries from here on differ on the device
  Buffer<std::byte*> device_table_;
};

}  // namespace draftline
