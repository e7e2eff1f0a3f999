#include "cache/sequence.h"

#include <algorithm>
#include <utility>

namespace draftline {

Sequence::Sequence(Backend& backend, int context, const StateLayout& target,
                   const StateLayout* draft, int block)
    : backend_(backend),
      context_(context),
      forgets_(target.forgets()),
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
  if (forgets_) {
    while (usable_ > 0 && checkpoints_[usable_ - 1].position > computed_) --usable_;
    if (lost_ || !holds(computed_)) fall_back();
  } else if (draft_) {
    // A draft cache is filled from the target's streams, so what it lacks the target runs again.
    computed_ = std::min(computed_, draft_->reopen(length));
  }
  history_.rewind(computed_);
}

int Sequence::resumable(int length) const {
  const int position = std::min(computed_, length);
  return !forgets_ || (!lost_ && holds(position)) ? position : last_checkpoint(position);
}

void Sequence::reset() {
  rewind(0);
  checkpoints_.clear();
  target_.clear();
  recurrent_.clear();
  if (draft_) draft_->clear();
}

bool Sequence::holds(int position) const {
  return recurrent_.settled() <= position && target_.holds(position) &&
         (!draft_ || draft_->holds(position));
}

int Sequence::last_checkpoint(int position) const {
  int last = 0;
  for (const Checkpoint& checkpoint : std::span(checkpoints_).first(usable_)) {
    if (checkpoint.position <= position) last = checkpoint.position;
  }
  return last;
}

void Sequence::fall_back() {
  lost_ = true;
  computed_ = last_checkpoint(computed_);
  history_.rewind(computed_);
}

// Pages are only ever written past the computed positions, but recurrent state is updated in place.
void Sequence::abandon() {
  if (!recurrent_.empty()) fall_back();
}

// Does on the device what rewinding decided.
void Sequence::recover() {
  checkpoints_.resize(usable_);
  if (!lost_) return;
  const Checkpoint start;
  const Checkpoint& checkpoint = checkpoints_.empty() ? start : checkpoints_.back();
  target_.restore(checkpoint.target, checkpoint.position);
  recurrent_.restore(checkpoint.recurrent, checkpoint.position);
  if (draft_) draft_->restore(checkpoint.draft, checkpoint.position);
  lost_ = false;
}

// Less than a page is computed again in about the time of one token.
bool Sequence::worth_a_checkpoint(int position) const {
  return forgets_ && position >= last_checkpoint(computed_) + kPageSize;
}

// The older one goes, unless it is the fork's and saves more tokens than the newer one adds.
void Sequence::drop_checkpoint() {
  static_assert(kCheckpoints == 2);
  const int older = checkpoints_[0].position, newer = checkpoints_[1].position;
  const bool spared = older <= fork_ && fork_ < newer && older > newer - older;
  checkpoints_.erase(checkpoints_.begin() + (spared ? 1 : 0));
  --usable_;
}

void Sequence::take_checkpoint() {
  const int position = recurrent_.empty() ? computed_ - kPromptTail : recurrent_.settled();
  if (!worth_a_checkpoint(position) || !holds(position)) return;
  if (checkpoints_.size() == kCheckpoints) drop_checkpoint();
  checkpoints_.push_back({position, target_.snapshot(position),
                          draft_ ? draft_->snapshot(position) : PagedCache::Snapshot{},
                          recurrent_.snapshot()});
  ++usable_;
}

void Sequence::end_prompt() {
  recover();
  if (std::exchange(after_prompt_, false)) take_checkpoint();
}

int Sequence::until_fork(int rows) const {
  const bool stops = computed_ < fork_ && worth_a_checkpoint(fork_ - kPromptTail);
  return stops ? std::min(rows, fork_ - computed_) : rows;
}

SequenceSlice Sequence::stage(int rows, Rows kind) {
  recover();
  if (computed_ == fork_) take_checkpoint();
  if (kind != Rows::Prompt) end_prompt();
  after_prompt_ = kind == Rows::Prompt;
  const int end = computed_ + rows;
  return {target_.prepare(computed_, end), 0, rows, computed_,
          recurrent_.prepare(computed_, end, kind == Rows::Tentative ? rows : kPromptTail)};
}

SequenceSlice Sequence::stage_draft(int rows) {
  recover();
  return {draft_ ? draft_->prepare(computed_, computed_ + rows) : nullptr, 0, rows, computed_};
}

std::span<const TokenCount> Sequence::history(int prompt_length) {
  return history_.of(std::span(tokens_).first(computed_), prompt_length);
}

std::vector<uint16_t> Sequence::target_state() {
  recover();
  std::vector<uint16_t> state;
  target_.read(computed_, state);
  recurrent_.read(computed_, state);
  return state;
}

std::vector<uint16_t> Sequence::draft_state() {
  recover();
  std::vector<uint16_t> state;
  if (draft_) draft_->read(computed_, state);
  return state;
}

size_t Sequence::target_bytes() const {
  return target_.bytes() + recurrent_.bytes() + checkpoints_.size() * recurrent_.snapshot_bytes();
}

PassGuard::~PassGuard() {
  if (std::uncaught_exceptions() == exceptions_) return;
  for (const Run& run : runs_) run.sequence->abandon();
}

}  // namespace draftline
