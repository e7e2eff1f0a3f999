#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cache/layout.h"
#include "cache/page_pool.h"

namespace draftline {

// One sequence's recurrent state, for all layers. The stored state is that of position(), and a log
// holds the inputs since, so any position from there to the end of the last pass can be resumed:
// committing and rejecting rows cost nothing. Memory is allocated when it is first needed.
class RecurrentState {
 public:
  RecurrentState(Backend& backend, PagePool pool, const StateLayout& layout);

  void use_pool(PagePool pool) { pool_ = std::move(pool); }

  static size_t max_bytes(const StateLayout& layout, int undo, int snapshots);

  bool empty() const { return layout_.recurrent_layouts.empty(); }
  int position() const { return position_; }

  // For a pass over [begin, end), after which it can go back `undo` positions, or to position().
  RecurrentView prepare(int begin, int end, int undo);
  // The bytes that prepare() would add for that `undo`.
  size_t growth(int undo) const;

  // A copy of the state at position(), and of the inputs logged up to `end`.
  Block snapshot(int end) const;
  // Goes on at `end` from a snapshot whose state is that of `position`. The start needs none.
  void restore(const Block& snapshot, int position, int end);
  // The size of a snapshot that ends `logged` positions after its state.
  size_t snapshot_bytes(int logged) const { return sizes_.snapshot(logged); }

  void clear();
  size_t bytes() const { return state_ ? sizes_.state + slots_ * sizes_.slot : 0; }

  // Appends the state at position `length`, as StateLayout::parts lists it. It changes nothing.
  void read(int length, std::vector<uint16_t>& out) const;

 private:
  // In bytes over all layers, and `history` in positions.
  struct Sizes {
    explicit Sizes(const StateLayout& layout);
    int slots(int undo) const;
    size_t snapshot(int logged) const { return state + (history + logged) * slot; }

    size_t state = 0;
    size_t slot = 0;
    int history = 0;
  };

  Block allocate(size_t bytes) const { return pool_.allocate({static_cast<int64_t>(bytes)}); }
  void reserve(int undo, int end);
  void copy_inputs(int begin, int end, std::byte* to, int to_slots, const std::byte* from,
                   int from_slots) const;

  Backend& backend_;
  PagePool pool_;
  const StateLayout& layout_;
  Sizes sizes_;
  Block state_, log_;
  int slots_ = 0;
  int position_ = 0;
};

}  // namespace draftline
