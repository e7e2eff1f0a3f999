// Sequence, the one interface through which the engine reaches every kind of per-sequence state.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "cache/checkpoints.h"
#include "cache/history.h"
#include "cache/paged_cache.h"
#include "cache/recurrent_state.h"

namespace draftline {

// What will become of a forward pass's rows.
enum class RowKind {
  Prompt,       // all are committed, and a prompt may end with them
  CatchUp,      // all are committed, in the middle of a reply
  Speculative,  // any number of them may be committed, and undoing them is free until the next pass
};

// Refuses ids outside the vocabulary, calling them `origin`.
void check_ids(std::span<const int32_t> ids, int vocabulary, const char* origin);

// A list of tokens, and the KV cache and recurrent state that models derive from it. The state may
// lag: the tokens from computed() on are pending.
//
// Sliding windows and recurrent layers overwrite old state, so a long rewind falls back to a
// checkpoint, or to the start. cache/checkpoints.h says where those are taken.
//
// append, commit, rewind and the planning of checkpoints never touch the device, so they need no
// lock.
class Sequence {
 public:
  // The layouts must outlive it. A drafter writes `block` rows past the computed ones.
  Sequence(Backend& backend, int context, const StateLayout& target,
           const StateLayout* draft = nullptr, int block = 0);

  // Makes an empty sequence one of a scheduler's, whose state others will resume from.
  void join(const PagePool& pool);
  const PagePool& pool() const { return pool_; }

  int context() const { return context_; }
  const std::vector<int32_t>& tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int computed() const { return computed_; }
  int pending() const { return length() - computed_; }
  const PagedCache* draft_cache() const { return draft_ ? &*draft_ : nullptr; }

  void append(std::span<const int32_t> tokens);
  // Keeps the state that the last pass wrote for the next `rows` tokens.
  void commit(int rows) { computed_ += rows; }
  // computed() may end up well below `length`.
  void rewind(int length);
  // What computed() would be after a rewind to `length`.
  int resumable(int length) const;
  // Both let go of the state's memory. evict() keeps the tokens, which are all pending again.
  void reset();
  void evict();

  // Asks for a checkpoint when computed() reaches `position`, if this model needs any.
  void plan_checkpoint(int position, CheckpointReason reason);
  // How many of the next `rows` a prefill chunk should take: it stops at a planned checkpoint.
  int chunk_rows(int rows) const { return checkpoints_.rows_until_planned(computed_, rows); }

  // Makes room for a pass of the target over `rows` positions from computed() on. The pass must
  // then run, under a PassGuard. Runner::pad stages one sequence several times for a pass,
  // from position 0 and the longest first.
  SequenceSlice stage(int rows, RowKind kind);
  // Makes that room in the draft cache. Without one, the slice has no pages.
  SequenceSlice stage_draft(int rows);
  // The device address of a position's row in the draft cache's first AuxCache; null if that has no
  // page for it.
  std::byte* draft_row(int position);
  // The target's page table, up to date and mapped as far as position computed().
  PageTable target_pages();
  // What the pool grows by until `length` tokens are computed and `drafts` more verified.
  CacheSize growth(int length, int drafts) const;
  // Takes a prompt's checkpoint without waiting for another pass.
  void end_prompt();
  // Gives up what a pass that failed may have left half written.
  void abandon();

  // The state of the computed tokens, with every checkpoint. It copies only recurrent state.
  Snapshot snapshot();
  // A snapshot for the prefix cache, which takes the checkpoints over. It has one at its very end
  // only if one is due, or if the sequence is `ending`.
  Snapshot publish(bool ending);
  // Replaces the state with one that was computed from the same leading tokens. computed() ends up
  // below the snapshot's length if no checkpoint reaches that far.
  void restore(Snapshot snapshot);
  // Whether a snapshot from a file has the shape that restore() relies on.
  bool can_restore(const Snapshot& snapshot) const;

  // The computed tokens in device memory, for penalties.
  std::span<const TokenCount> history(int prompt_length);

  // The state after the computed tokens, as StateLayout::parts lists it. Its bits do not depend on
  // how it was reached.
  std::vector<uint16_t> target_state();
  std::vector<uint16_t> draft_state();

  // Checkpoints included, and pages that others share too.
  size_t target_bytes() const;
  size_t draft_bytes() const;

 private:
  bool target_overwrites() const { return !recurrent_.empty() || target_.has_windows(); }
  bool overwrites() const { return target_overwrites() || (draft_ && draft_->has_windows()); }
  bool can_resume(int position) const;
  bool survives_rewind(int length) const;
  int fallback(int length) const;
  void fall_back(int length);
  void apply_rewind();
  std::optional<Checkpoint> capture();
  void take_checkpoint(CheckpointReason reason);
  void take_due_checkpoint();
  Snapshot share();

  Backend& backend_;
  int context_;
  int block_;
  size_t bytes_per_token_;
  PagePool pool_;
  std::vector<int32_t> tokens_;
  int computed_ = 0;
  PagedCache target_;
  RecurrentState recurrent_;
  std::optional<PagedCache> draft_;

  Checkpoints checkpoints_;
  bool takes_checkpoints_;
  bool needs_restore_ = false;  // the windows and recurrent state are stale: see apply_rewind()
  bool after_prompt_ = false;

  History history_;
};

// The next `rows` tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int rows;
};

// Abandons the chunks' sequences if an exception ends its scope.
class PassGuard {
 public:
  explicit PassGuard(std::span<const Chunk> chunks) : chunks_(chunks) {}
  PassGuard(const PassGuard&) = delete;
  PassGuard& operator=(const PassGuard&) = delete;
  ~PassGuard();

 private:
  std::span<const Chunk> chunks_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace draftline
