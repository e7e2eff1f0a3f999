// What a model's layers keep for each sequence, and the memory that this takes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace draftline {

inline constexpr int kCheckpoints = 2;  // that a sequence keeps even when memory is short
// A checkpoint also serves this many positions before its own, since a chat template may spell the
// opening of a reply differently once that is an earlier turn.
inline constexpr int kPromptTail = 8;

// A run of equal rows in an audit of a sequence's state.
struct StatePart {
  std::string name;  // "cache 3"
  int first_position;
  int stride;  // in positions, between rows
  int rows;
  size_t row_bytes;
};

// Each layer declares what it keeps and remembers the index that it gets. It looks that up for
// every pass, since later declarations change the entry. A layer that shares another's state uses
// the other's index.
struct StateLayout {
  // Runs a layer's logged rows for a step whose slices have no rows of their own.
  using ReplayLog = std::function<void(Backend&, const RecurrentLayout&, const ForwardBatch&)>;

  // With a sliding window, a cache is a ring buffer of pages.
  int declare(const Attention& attention);
  int declare(const AuxCache& aux_cache);
  int declare(RecurrentLayout recurrent_layout, ReplayLog replay_log);

  // Whether later tokens overwrite state that a rewind may need.
  bool needs_checkpoints() const;

  // The most that a target's sequence of `length` tokens takes, with kCheckpoints checkpoints, when
  // it verifies up to `drafts` drafts at a time.
  size_t target_bytes(int length, int drafts) const;
  // The most that a draft cache takes. `checkpointed` is whether its target needs_checkpoints().
  size_t draft_bytes(int length, int block, bool checkpointed) const;
  // What each further token adds once every window is full.
  size_t bytes_per_token() const;
  // All that a row at position `length` can see, in the order of an audit.
  std::vector<StatePart> parts(int length) const;

  int max_rows = kMaxRows;  // in one pass
  std::vector<Attention> cache;
  std::vector<AuxCache> aux_caches;
  std::vector<RecurrentLayout> recurrent_layouts;
  std::vector<ReplayLog> replay_logs;  // one for each recurrent layout
};

}  // namespace draftline
