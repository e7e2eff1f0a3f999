// Where a sequence with sliding windows or recurrent layers takes checkpoints, and which it keeps.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cache/snapshot.h"

namespace draftline {

// In rising order of how likely a later prompt is to resume there.
enum class CheckpointReason {
  Spare,   // a turn boundary, or the middle of a long prompt
  End,     // of a prompt or a reply
  Branch,  // where another prompt is known to part from this one
};

// Where a prompt whose first `computed` tokens have their state may later be edited: after the
// tokens that end a turn, and before a last question that follows a long text. The gaps grow with
// the distance from the end, so an edit costs at most a quarter more than what follows it. Each
// one ends a pass, of up to `max_rows` rows.
std::vector<int> likely_edits(std::span<const int32_t> prompt, int computed,
                              std::span<const int32_t> turn_ends, int max_rows);

// One sequence's checkpoints, taken and planned. Only the functions that say so free memory.
class Checkpoints {
 public:
  std::span<const Checkpoint> usable() const { return std::span(taken_).first(usable_); }
  // The latest position up to `position` that a checkpoint can resume, or 0.
  int resumable(int position) const;
  const Checkpoint* covering(int position) const;
  // Whether a checkpoint at `position` would save enough work over the latest one.
  bool worthwhile(int position, CheckpointReason reason) const;
  // Whether a prompt has gone on for long without one, with `pending` tokens still to come.
  bool overdue(int position, int pending) const;

  void plan(int position, CheckpointReason reason);
  int rows_until_planned(int computed, int rows) const;
  // Forgets the plans up to `position`, and says why a checkpoint was planned exactly there.
  std::optional<CheckpointReason> reach(int position);

  void rewind(int position);
  // Frees those that rewind() passed.
  void free_unusable() { taken_.resize(usable_); }
  // Frees the least useful until one more fits in `bytes`, but for the kCheckpoints that always do.
  void make_room(size_t bytes, int length);
  void add(Checkpoint checkpoint);
  // Frees them all, and forgets the plans.
  void assign(std::vector<Checkpoint> checkpoints);
  // Frees them all, once the prefix cache has them. They still count for worthwhile().
  void hand_over();

 private:
  int latest(int position) const;

  std::vector<Checkpoint> taken_;  // in order of position
  size_t usable_ = 0;              // the rest were rewound past, and wait to be freed
  std::map<int, CheckpointReason> planned_;
  int handed_over_ = 0;  // the position of the latest that the prefix cache took
  int branch_ = 0;       // the latest position that was planned as a Branch
};

}  // namespace draftline
