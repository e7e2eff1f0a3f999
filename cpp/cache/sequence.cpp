#include "cache/sequence.h"

#include <algorithm>
#include <utility>

namespace draftline {

void check_ids(std::span<const int32_t> ids, int vocabulary, const char* origin) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary) {
      fail(Fault::Argument, origin, " ", id, " is outside the vocabulary of ", vocabulary);
    }
  }
}

Sequence::Sequence(Backend& backend, int context, const StateLayout& target,
                   const StateLayout* draft, int block)
    : backend_(backend),
      context_(context),
      needs_checkpoints_(target.needs_checkpoints()),
      target_(backend, target, context, kMaxRows),
      recurrent_(backend, target),
      history_(backend) {
  // The drafter always runs a whole block, even at the very end of the context.
  if (draft) draft_.emplace(backend, *draft, context + block, std::max(block, kPromptTail));
}

void Sequence::append(std::span<const int32_t> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Sequence::rewind(int length) {
  tokens_.resize(length);
  computed_ = std::min(computed_, length);
  if (needs_checkpoints_) {
    while (usable_ > 0 && checkpoints_[usable_ - 1].position > computed_) --usable_;
    if (needs_restore_ || !can_resume(computed_)) fall_back_to_checkpoint();
  } else if (draft_) {
    // A draft cache is filled from the target's hidden states, so the target reruns what it lacks.
    computed_ = std::min(computed_, draft_->reopen(length));
  }
  history_.rewind(computed_);
}

int Sequence::resumable(int length) const {
  const int position = std::min(computed_, length);
  return !needs_checkpoints_ || (!needs_restore_ && can_resume(position))
             ? position
             : last_checkpoint(position);
}

void Sequence::reset() {
  rewind(0);
  checkpoints_.clear();
  target_.clear();
  recurrent_.clear();
  if (draft_) draft_->clear();
}

void Sequence::evict() {
  std::vector<int32_t> kept = std::move(tokens_);
  tokens_.clear();
  reset();
  tokens_ = std::move(kept);
}

bool Sequence::can_resume(int position) const {
  return recurrent_.position() <= position && target_.can_resume(position) &&
         (!draft_ || draft_->can_resume(position));
}

int Sequence::last_checkpoint(int position) const {
  int last = 0;
  for (const Checkpoint& checkpoint : std::span(checkpoints_).first(usable_)) {
    if (checkpoint.position <= position) last = checkpoint.position;
  }
  return last;
}

void Sequence::fall_back_to_checkpoint() {
  needs_restore_ = true;
  computed_ = last_checkpoint(computed_);
  history_.rewind(computed_);
}

// Pages are only ever written past the computed positions, but recurrent state is updated in place.
void Sequence::abandon() {
  if (!recurrent_.empty()) fall_back_to_checkpoint();
}

// Frees the checkpoints that rewind() passed, and restores the one that it fell back to.
void Sequence::apply_rewind() {
  checkpoints_.resize(usable_);
  if (!needs_restore_) return;
  const Checkpoint start;
  const Checkpoint& checkpoint = checkpoints_.empty() ? start : checkpoints_.back();
  target_.restore(checkpoint.target, checkpoint.position);
  recurrent_.restore(checkpoint.recurrent, checkpoint.position);
  if (draft_) draft_->restore(checkpoint.draft, checkpoint.position);
  needs_restore_ = false;
}

// Less than a page is computed again in about the time of one token.
bool Sequence::worth_a_checkpoint(int position) const {
  return needs_checkpoints_ && position >= last_checkpoint(computed_) + kPageSize;
}

// Evicts the older checkpoint. If that covers a shared prefix which is longer than the gap between
// the two, the newer one goes instead.
void Sequence::drop_checkpoint() {
  static_assert(kCheckpoints == 2);
  const int older = checkpoints_[0].position, newer = checkpoints_[1].position;
  const bool spared = older <= shared_prefix_ && shared_prefix_ < newer && older > newer - older;
  checkpoints_.erase(checkpoints_.begin() + (spared ? 1 : 0));
  --usable_;
}

void Sequence::take_checkpoint() {
  const int position = recurrent_.empty() ? computed_ - kPromptTail : recurrent_.position();
  if (!worth_a_checkpoint(position) || !can_resume(position)) return;
  if (checkpoints_.size() == kCheckpoints) drop_checkpoint();
  checkpoints_.push_back({position, target_.snapshot(position),
                          draft_ ? draft_->snapshot(position) : PagedCache::Snapshot{},
                          recurrent_.snapshot()});
  ++usable_;
}

void Sequence::end_prompt() {
  apply_rewind();
  if (std::exchange(after_prompt_, false)) take_checkpoint();
}

int Sequence::chunk_rows(int rows) const {
  const bool stops = computed_ < shared_prefix_ && worth_a_checkpoint(shared_prefix_ - kPromptTail);
  return stops ? std::min(rows, shared_prefix_ - computed_) : rows;
}

SequenceSlice Sequence::stage(int rows, RowKind kind) {
  apply_rewind();
  if (computed_ == shared_prefix_) take_checkpoint();
  if (kind != RowKind::Prompt) end_prompt();
  after_prompt_ = kind == RowKind::Prompt;
  const int end = computed_ + rows;
  return {target_.prepare(computed_, end), 0, rows, computed_,
          recurrent_.prepare(computed_, end, kind == RowKind::Speculative ? rows : kPromptTail)};
}

SequenceSlice Sequence::stage_draft(int rows) {
  apply_rewind();
  return {draft_ ? draft_->prepare(computed_, computed_ + rows) : nullptr, 0, rows, computed_};
}

std::byte* Sequence::draft_row(int position) {
  apply_rewind();
  return draft_ ? draft_->aux_row(0, position) : nullptr;
}

std::span<const TokenCount> Sequence::history(int prompt_length) {
  return history_.of(std::span(tokens_).first(computed_), prompt_length);
}

std::vector<uint16_t> Sequence::target_state() {
  apply_rewind();
  std::vector<uint16_t> state;
  target_.read(computed_, state);
  recurrent_.read(computed_, state);
  return state;
}

std::vector<uint16_t> Sequence::draft_state() {
  apply_rewind();
  std::vector<uint16_t> state;
  if (draft_) draft_->read(computed_, state);
  return state;
}

size_t Sequence::target_bytes() const {
  return target_.bytes() + recurrent_.bytes() + checkpoints_.size() * recurrent_.snapshot_bytes();
}

PassGuard::~PassGuard() {
  if (std::uncaught_exceptions() == exceptions_) return;
  for (const Chunk& chunk : chunks_) chunk.sequence->abandon();
}

}  // namespace draftline
