// Decides which slot of an expert cache holds which expert. One thread block runs this on the GPU,
// between a layer's router and its matmuls. It has no CUDA in it, so the tests run it on the CPU.
//
// Eviction is by the CLOCK algorithm, an approximation of LRU. A hit sets its slot's `referenced`
// bit. A hand goes round the slots, clearing set bits and evicting where it finds none.
//
// A pass of many rows wants more experts than the cache holds, and under LRU would evict each one
// just before the next pass wants it. Such a scan therefore sets no bits and puts the hand back,
// so that its layers reuse the same few slots and the rest keep their experts.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace draftline::cuda {

struct SlotState {
  int32_t hand;
  int32_t filled;         // the slots from here on have never held an expert
  int32_t missing;        // how many experts the latest request has to copy
  int64_t reads, misses;  // totals
};

// All zeros is an empty cache, so slots and experts are stored as their index plus one.
struct SlotTable {
  int layers, experts, slots;
  SlotState* state;
  int32_t* slot_of;     // [layer][expert]
  int32_t* owner;       // [slot]: an index into slot_of
  int32_t* referenced;  // [slot]
  int32_t* missing;     // [experts]: those that the latest request has to copy

  // Negative if the expert is not cached.
  DRAFTLINE_SHARED int slot(int layer, int expert) const {
    return slot_of[layer * experts + expert] - 1;
  }
};

struct SlotRequest {
  int layer;
  const uint32_t* counts;  // [experts]: non-zero for those that are wanted; null for all
  int running_layer;       // whose experts may be in use and must stay, or -1

  DRAFTLINE_SHARED bool wants(int expert) const { return !counts || counts[expert] > 0; }
};

// Where a thread stands among those of its block for which some condition holds.
struct Rank {
  int before;
  int total;
};

// Gives every wanted expert a slot, and lists those that were not cached. The table must have
// slots for all experts of the request's layer, and of its running layer if it has one.
//
// Called by every thread of a `Block`, which has thread(), threads() and rank(condition). The last
// is also a barrier.
template <typename Block>
DRAFTLINE_SHARED void assign_slots(const SlotTable& table, const SlotRequest& request,
                                   Block& block) {
  SlotState state = *table.state;
  int reads = 0;
  state.missing = 0;
  for (int first = 0; first < table.experts; first += block.threads()) {
    const int expert = first + block.thread();
    const bool read = expert < table.experts && request.wants(expert);
    const bool missing = read && table.slot(request.layer, expert) < 0;
    const Rank rank = block.rank(missing);
    if (missing) table.missing[state.missing + rank.before] = expert;
    state.missing += rank.total;
    reads += block.rank(read).total;
  }
  const bool scan = reads * table.layers > table.slots;
  for (int expert = block.thread(); !scan && expert < table.experts; expert += block.threads()) {
    const int slot = table.slot(request.layer, expert);
    if (slot >= 0 && request.wants(expert)) table.referenced[slot] = 1;
  }

  // The threads look at the next slots together, and the hand stops at the last one evicted.
  int hand = state.hand;
  for (int placed = 0; placed < state.missing;) {
    const int slot = (hand + block.thread()) % table.slots;
    const bool looks = block.thread() < table.slots;
    const int owner = looks ? table.owner[slot] - 1 : -1, layer = owner / table.experts;
    const bool in_use =
        owner >= 0 && (layer == request.running_layer ||
                       (layer == request.layer && request.wants(owner % table.experts)));
    const bool evictable = looks && !in_use && !table.referenced[slot];
    const Rank rank = block.rank(evictable);
    const bool passed = looks && placed + rank.before < state.missing;
    if (passed && !in_use) table.referenced[slot] = 0;
    if (passed && evictable) {
      const int entry = request.layer * table.experts + table.missing[placed + rank.before];
      if (owner >= 0) table.slot_of[owner] = 0;
      table.slot_of[entry] = slot + 1;
      table.owner[slot] = entry + 1;
    }
    hand = (hand + block.rank(passed).total) % table.slots;
    placed += rank.total;
  }

  if (block.thread() > 0) return;
  if (!scan || state.filled < table.slots) state.hand = hand;
  state.filled =
      state.filled + state.missing < table.slots ? state.filled + state.missing : table.slots;
  state.reads += reads;
  state.misses += state.missing;
  *table.state = state;
}

}  // namespace draftline::cuda
