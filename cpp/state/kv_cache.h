#pragma once

#include <cstdint>
#include <vector>

#include "ops/backend.h"

namespace draftline {

// One sequence's keys and values for one model, addressed by absolute position through a page
// table. It keeps no length: a rejected row is simply overwritten later. Pages are allocated as
// positions are reached, and a sliding layer reuses the pages that have left its window.
class KvCache {
 public:
  // Positions stay below `capacity`, and are written at most `lookahead` past the committed ones.
  KvCache(Backend& backend, std::vector<Attention> layers, int capacity, int lookahead);

  // Maps positions [begin, end) for writing. Sliding layers keep only the last of a long range.
  PageTable prepare(int begin, int end);

  // Goes back to `length` positions, and returns how many of them may be kept. That is fewer when
  // a sliding layer has dropped some that are in view again; the caller writes those anew.
  int rewind(int length);

  // Frees every page.
  void clear();

  size_t bytes() const;
  // How many positions have been mapped since it was last cleared.
  int extent() const { return static_cast<int>(table_.size() / layers_.size()) * kPageSize; }

  // Appends all that a row at position `length` could see, layer by layer, as halves.
  void read(int length, std::vector<uint16_t>& out) const;

 private:
  // The layers with one window. A slot holds one page of each of them.
  struct Group {
    std::vector<Attention> layers;
    size_t slot_bytes = 0;
    int ring = 0;  // page p lives in slot p % ring
    std::vector<Memory> slots;
    std::vector<int> pages;  // which page each slot holds, or -1
    int first_valid = 0;     // positions below this were dropped
  };

  void map(Group& group, int page);
  void point(const Group& group, int page, std::byte* slot);

  Backend& backend_;
  std::vector<Attention> layers_;
  std::vector<Group> groups_;
  std::vector<std::byte*> table_;  // the host's copy, as far as pages have been mapped
  size_t first_stale_ = 0;         // entries from here on differ on the device
  Buffer<std::byte*> device_table_;
};

}  // namespace draftline
