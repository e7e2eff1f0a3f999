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
// checkpoint, or to the start. A target that has them gets a checkpoint near the end of each
// prompt, and one near the end of a prefix that other prompts are expected to share.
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
  int pending() const { return length() - computed_; }
  const PagedCache* draft_cache() const { return draft_ ? &*draft_ : nullptr; }

  void append(std::span<const int32_t> tokens);
  // Keeps the state that the last pass wrote for the next `rows` tokens.
  void commit(int rows) { computed_ += rows; }
  // computed() may end up well below `length`.
  void rewind(int length);
  // What computed() would be after a rewind to `length`.
  int resumable(int length) const;
  // Both free the state's memory. evict() keeps the tokens, which are all pending again.
  void reset();
  void evict();

  int shared_prefix() const { return shared_prefix_; }
  void set_shared_prefix(int length) { shared_prefix_ = length; }
  // How many of the next `rows` a prefill chunk should take: it stops at the end of the shared
  // prefix if that needs a checkpoint.
  int chunk_rows(int rows) const;

  // Makes room for a pass of the target over `rows` positions from computed() on. The pass must
  // then run, under a PassGuard. Runner::pad stages one sequence several times for a pass,
  // from position 0 and the longest first.
  SequenceSlice stage(int rows, RowKind kind);
  // Makes that room in the draft cache. Without one, the slice has no pages.
  SequenceSlice stage_draft(int rows);
  // The device address of a position's row in the draft cache's first AuxCache; null if that has no
  // page for it.
  std::byte* draft_row(int position);
  // Valid after stage().
  PageTable target_pages() const { return target_.pages(); }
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

  bool can_resume(int position) const;
  int last_checkpoint(int position) const;
  void fall_back_to_checkpoint();
  void apply_rewind();
  bool worth_a_checkpoint(int position) const;
  void drop_checkpoint();
  void take_checkpoint();

  Backend& backend_;
  int context_;
  bool needs_checkpoints_;
  std::vector<int32_t> tokens_;
  int computed_ = 0;
  PagedCache target_;
  RecurrentState recurrent_;
  std::optional<PagedCache> draft_;

  std::vector<Checkpoint> checkpoints_;  // in order of position
  size_t usable_ = 0;                    // the rest were rewound past, and wait to be freed
  bool needs_restore_ = false;  // the device's state is stale: restore the checkpoint at computed_
  bool after_prompt_ = false;
  int shared_prefix_ = 0;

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
