#pragma once

#include <cstdint>
#include <vector>

#include "cache/layout.h"

namespace draftline {

// One sequence's recurrent state, for all layers. The stored state is that of position(), and a log
// holds the inputs since, so any position from there to the end of the last pass can be resumed:
// committing and rejecting rows cost nothing. Memory is allocated when it is first needed.
class RecurrentState {
 public:
  RecurrentState(Backend& backend, const StateLayout& layout);

  static size_t max_bytes(const StateLayout& layout, int undo, int snapshots);

  bool empty() const { return layout_.recurrent_layouts.empty(); }
  int position() const { return position_; }

  // For a pass over [begin, end), after which it can go back `undo` positions, or to position().
  RecurrentView prepare(int begin, int end, int undo);

  // A copy of the state at position().
  Memory snapshot() const;
  // Position 0 needs no snapshot.
  void restore(const Memory& snapshot, int position);

  void clear();
  size_t bytes() const { return state_ ? sizes_.state + slots_ * sizes_.slot : 0; }
  size_t snapshot_bytes() const { return sizes_.snapshot(); }

  // Appends the state at position `length`, as StateLayout::parts lists it. It changes nothing.
  void read(int length, std::vector<uint16_t>& out) const;

 private:
  // In bytes over all layers, and `history` in positions.
  struct Sizes {
    explicit Sizes(const StateLayout& layout);
    int slots(int undo) const;
    size_t snapshot() const { return state + history * slot; }

    size_t state = 0;
    size_t slot = 0;
    int history = 0;
  };

  void copy_inputs(int begin, int end, std::byte* to, int to_slots, const std::byte* from,
                   int from_slots) const;

  Backend& backend_;
  const StateLayout& layout_;
  Sizes sizes_;
  Memory state_, log_;
  int slots_ = 0;
  int position_ = 0;
};

}  // namespace draftline
