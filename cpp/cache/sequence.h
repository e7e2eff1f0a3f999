#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "cache/history.h"
#include "cache/paged_cache.h"
#include "cache/recurrent_state.h"

namespace draftline {

inline constexpr int kCheckpoints = 2;  // that a sequence keeps
// A checkpoint stands this far before the end of a prompt, since a chat template may spell the
// opening of the reply differently once that is an earlier turn.
inline constexpr int kPromptTail = 8;

// What will become of a pass's rows.
enum class Rows {
  Prompt,     // they are committed
  Backlog,    // the same, but no prompt ends with them
  Tentative,  // any number of them may be, and taking those back is free until the next pass
};

// A list of tokens and the state that models derive from it. The state may lag: tokens from
// computed() on have yet to be run.
//
// Windows and recurrences forget, and a rewind past what they hold falls back to a checkpoint, or
// to the start. For a target that has them, the first other pass after a prompt takes one. So does
// a pass that starts at the fork: the place where later texts are expected to part from this one.
//
// append, commit and rewind never touch the device, so they need no lock.
class Sequence {
 public:
  // The layouts must outlive it. A drafter writes `block` rows past the computed ones.
  Sequence(Backend& backend, int context, const StateLayout& target,
           const StateLayout* draft = nullptr, int block = 0);

  int context() const { return context_; }
  const std::vector<int32_t>& tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int computed() const { return computed_; }
  const PagedCache* draft_cache() const { return draft_ ? &*draft_ : nullptr; }

  void append(std::span<const int32_t> tokens);
  // Keeps the state that the last pass wrote for the next `rows` tokens.
  void commit(int rows) { computed_ += rows; }
  // computed() may end up well below `length`.
  void rewind(int length);
  // Where a rewind to `length` would let the target go on from.
  int resumable(int length) const;
  // Also frees the state's memory.
  void reset();

  int fork() const { return fork_; }
  void set_fork(int position) { fork_ = position; }
  // The rows that a pass should take of the next `rows`: it ends at a fork that lacks a checkpoint.
  int until_fork(int rows) const;

  // Makes room for a pass of the target over `rows` positions from computed() on. The pass must
  // then run, under a PassGuard. Filler may stage one sequence several times for a pass, from
  // position 0 and the longest first.
  SequenceSlice stage(int rows, Rows kind);
  // The same in the draft cache. Without one, the segment has no pages.
  SequenceSlice stage_draft(int rows);
  // Takes a prompt's checkpoint without waiting for another pass.
  void end_prompt();
  // Gives up what a pass that failed may have left half written.
  void abandon();

  // The computed tokens in device memory, for penalties.
  std::span<const TokenCount> history(int prompt_length);

  // The state after the computed tokens, as StateLayout::parts lists it. Its bits do not depend on
  // how it was reached.
  std::vector<uint16_t> target_state();
  std::vector<uint16_t> draft_state();

  size_t target_bytes() const;
  size_t draft_bytes() const { return draft_ ? draft_->bytes() : 0; }
  // The positions that the target has been given memory for.
  int extent() const { return target_.extent(); }

 private:
  struct Checkpoint {
    int position = 0;
    PagedCache::Snapshot target, draft;
    Memory recurrent;
  };

  bool holds(int position) const;
  int last_checkpoint(int position) const;
  void fall_back();
  void recover();
  bool worth_a_checkpoint(int position) const;
  void drop_checkpoint();
  void take_checkpoint();

  Backend& backend_;
  int context_;
  bool forgets_;
  std::vector<int32_t> tokens_;
  int computed_ = 0;
  PagedCache target_;
  RecurrentState recurrent_;
  std::optional<PagedCache> draft_;

  std::vector<Checkpoint> checkpoints_;  // in order of position
  size_t usable_ = 0;                    // the rest were rewound past, and wait to be freed
  bool lost_ = false;                    // computed_ is a checkpoint's, yet to be restored, or 0
  bool after_prompt_ = false;
  int fork_ = 0;

  History history_;
};

// The next `rows` tokens of a sequence.
struct Run {
  Sequence* sequence;
  int rows;
};

// Abandons the runs' sequences if an exception ends its scope.
class PassGuard {
 public:
  explicit PassGuard(std::span<const Run> runs) : runs_(runs) {}
  PassGuard(const PassGuard&) = delete;
  PassGuard& operator=(const PassGuard&) = delete;
  ~PassGuard();

 private:
  std::span<const Run> runs_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace draftline
