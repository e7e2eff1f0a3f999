// Keeps a sequence's KV caches and recurrent state in step with its tokens, through forward passes,
// rewinds and snapshots.
#include "cache/sequence.h"

#include <algorithm>
#include <utility>

namespace draftline {
namespace {

// A sequence's checkpoints may take this much, or as much as its pages of full attention.
constexpr size_t kLeastCheckpointBudget = size_t{64} << 20;

std::vector<const WindowPages*> windows_of(std::span<const Checkpoint> checkpoints,
                                           WindowPages Checkpoint::* cache) {
  std::vector<const WindowPages*> windows;
  for (const Checkpoint& checkpoint : checkpoints) windows.push_back(&(checkpoint.*cache));
  return windows;
}

}  // namespace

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
      block_(block),
      bytes_per_token_(target.bytes_per_token()),
      pool_(backend),
      target_(backend, pool_, target, context, target.max_rows),
      recurrent_(backend, pool_, target),
      takes_checkpoints_(target.needs_checkpoints()),
      history_(backend) {
  if (!draft) return;
  // The drafter always runs a whole block, even at the very end of the context.
  draft_.emplace(backend, pool_.without_tokens(), *draft, context + block,
                 std::max(block, kPromptTail));
}

// Alone, a sequence can afford to run a drafter's window again now and then. Every request that
// resumes from the prefix cache would have to, so here those windows get checkpoints too.
void Sequence::join(const PagePool& pool) {
  pool_ = pool;
  target_.use_pool(pool);
  recurrent_.use_pool(pool);
  if (draft_) draft_->use_pool(pool.without_tokens());
  takes_checkpoints_ = overwrites();
}

void Sequence::append(std::span<const int32_t> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Sequence::rewind(int length) {
  tokens_.resize(length);
  computed_ = std::min(computed_, length);
  checkpoints_.rewind(computed_);
  if (!survives_rewind(length)) fall_back(length);
  history_.rewind(computed_);
}

int Sequence::resumable(int length) const {
  return survives_rewind(length) ? std::min(computed_, length) : fallback(length);
}

void Sequence::reset() {
  evict();
  tokens_.clear();
}

void Sequence::evict() {
  computed_ = 0;
  needs_restore_ = after_prompt_ = false;
  history_.rewind(0);
  checkpoints_.assign({});
  target_.clear();
  recurrent_.clear();
  if (draft_) draft_->clear();
}

bool Sequence::can_resume(int position) const {
  return recurrent_.position() <= position && target_.can_resume(position) &&
         (!draft_ || draft_->can_resume(position));
}

// A draft cache's rows do not depend on each other, so its windows only need to be whole again
// once the pending tokens are computed.
bool Sequence::survives_rewind(int length) const {
  return !needs_restore_ && can_resume(target_overwrites() ? std::min(computed_, length) : length);
}

// A draft cache is filled from the target's hidden states, so the target reruns what it lacks.
int Sequence::fallback(int length) const {
  const int position = std::min(computed_, length);
  const int checkpointed = checkpoints_.resumable(position);
  if (target_overwrites() || !draft_) return checkpointed;
  return std::max(checkpointed, std::min(position, draft_->first_in_windows(length)));
}

// What was lost is computed again, and gets a checkpoint in case it is wanted a third time.
void Sequence::fall_back(int length) {
  const int wanted = std::exchange(computed_, fallback(length));
  needs_restore_ = true;
  after_prompt_ = false;
  history_.rewind(computed_);
  if (computed_ < wanted) plan_checkpoint(wanted, CheckpointReason::Branch);
}

// Pages are only ever written past the computed positions, but recurrent state is updated in place.
void Sequence::abandon() {
  if (!recurrent_.empty()) fall_back(computed_);
}

// Frees the checkpoints that rewind() passed, and restores the one that it fell back to.
void Sequence::apply_rewind() {
  checkpoints_.free_unusable();
  if (!needs_restore_) return;
  if (const Checkpoint* checkpoint = checkpoints_.covering(computed_)) {
    recurrent_.restore(checkpoint->recurrent, checkpoint->first, computed_);
    target_.restore_windows(checkpoint->target, checkpoint->first, computed_);
    if (draft_) draft_->restore_windows(checkpoint->draft, checkpoint->first, computed_);
  } else {
    recurrent_.restore(nullptr, 0, 0);
    target_.restart_windows(computed_);
    if (draft_) draft_->restart_windows(computed_);
  }
  needs_restore_ = false;
}

void Sequence::plan_checkpoint(int position, CheckpointReason reason) {
  if (takes_checkpoints_) checkpoints_.plan(position, reason);
}

// Empty while a drafter's window is being run again.
std::optional<Checkpoint> Sequence::capture() {
  int first = recurrent_.position();
  if (recurrent_.empty()) {
    first = std::max(computed_ - kPromptTail, 0);
    if (!can_resume(first)) first = computed_;
  }
  if (!can_resume(first)) return {};
  return Checkpoint{.first = first,
                    .last = computed_,
                    .target = target_.share_windows(first, computed_),
                    .draft = draft_ ? draft_->share_windows(first, computed_) : WindowPages{},
                    .recurrent = recurrent_.snapshot(computed_)};
}

void Sequence::take_checkpoint(CheckpointReason reason) {
  if (!takes_checkpoints_ || !checkpoints_.worthwhile(computed_, reason)) return;
  checkpoints_.make_room(std::max(kLeastCheckpointBudget, bytes_per_token_ * length()), length());
  try {
    std::optional<Checkpoint> checkpoint = capture();
    if (!checkpoint) return;
    checkpoint->spare = reason == CheckpointReason::Spare;
    checkpoints_.add(std::move(*checkpoint));
  } catch (const Error& error) {
    // A checkpoint only saves time, so a lack of memory for one fails nothing.
    if (error.fault() != Fault::Device) throw;
  }
}

void Sequence::take_due_checkpoint() {
  if (!takes_checkpoints_) return;
  if (const std::optional<CheckpointReason> reason = checkpoints_.reach(computed_)) {
    take_checkpoint(*reason);
  } else if (after_prompt_ && checkpoints_.overdue(computed_, pending())) {
    take_checkpoint(CheckpointReason::Spare);
  }
}

void Sequence::end_prompt() {
  apply_rewind();
  take_due_checkpoint();
  if (std::exchange(after_prompt_, false)) take_checkpoint(CheckpointReason::End);
}

SequenceSlice Sequence::stage(int rows, RowKind kind) {
  apply_rewind();
  kind == RowKind::Prompt ? take_due_checkpoint() : end_prompt();
  after_prompt_ = kind == RowKind::Prompt;
  const int end = computed_ + rows;
  const auto prepare = [&]() -> SequenceSlice {
    return {target_.prepare(computed_, end), 0, rows, computed_,
            recurrent_.prepare(computed_, end, kind == RowKind::Speculative ? rows : kPromptTail)};
  };
  try {
    return prepare();
  } catch (const Error&) {
    // The check that a context fits the memory counts only kCheckpoints checkpoints.
    if (checkpoints_.usable().size() <= kCheckpoints) throw;
    checkpoints_.make_room(0, length());
    return prepare();
  }
}

PageTable Sequence::target_pages() {
  apply_rewind();
  return target_.prepare(computed_, computed_ + 1);
}

SequenceSlice Sequence::stage_draft(int rows) {
  apply_rewind();
  return {draft_ ? draft_->prepare(computed_, computed_ + rows) : nullptr, 0, rows, computed_};
}

std::byte* Sequence::draft_row(int position) {
  apply_rewind();
  return draft_ ? draft_->aux_row(0, position) : nullptr;
}

CacheSize Sequence::growth(int length, int drafts) const {
  CacheSize size = target_.growth(computed_, std::min(length + drafts, context_));
  if (draft_) size += draft_->growth(computed_, length - 1 + std::max(block_, drafts + 1));
  if (recurrent_.empty()) return size;
  // A longer log is rare, and reserving one for every request would cost more than its state.
  size_t bytes = recurrent_.growth(std::clamp(drafts + 1, kPromptTail, 2 * kPromptTail));
  const bool in_prompt = after_prompt_ || computed_ < length - 1;
  if (in_prompt && checkpoints_.worthwhile(length - 1, CheckpointReason::Branch)) {
    bytes += recurrent_.snapshot_bytes(kPromptTail);
  }
  return size + CacheSize{static_cast<int64_t>(bytes)};
}

Snapshot Sequence::share() {
  const std::span<const Checkpoint> checkpoints = checkpoints_.usable();
  return {
      computed_,
      target_.share_full(computed_),
      draft_ ? draft_->share_full(computed_) : std::vector<Block>(ceil_div(computed_, kPageSize)),
      {checkpoints.begin(), checkpoints.end()}};
}

Snapshot Sequence::snapshot() {
  Snapshot snapshot = share();
  if (overwrites() && !needs_restore_ && checkpoints_.resumable(computed_) < computed_) {
    if (std::optional<Checkpoint> end = capture()) snapshot.checkpoints.push_back(std::move(*end));
  }
  return snapshot;
}

Snapshot Sequence::publish(bool ending) {
  if (needs_restore_) return share();  // it has yet to use its checkpoint
  take_due_checkpoint();
  if (ending) take_checkpoint(CheckpointReason::End);
  Snapshot snapshot = share();
  checkpoints_.hand_over();
  return snapshot;
}

void Sequence::restore(Snapshot snapshot) {
  evict();
  checkpoints_.assign(std::move(snapshot.checkpoints));
  computed_ = snapshot.length;
  if (overwrites()) fall_back(computed_);
  target_.restore_full(snapshot.target, computed_);
  if (draft_) draft_->restore_full(snapshot.draft, computed_);
}

bool Sequence::can_restore(const Snapshot& snapshot) const {
  const auto sound = [&](const Checkpoint& each) {
    const auto& [first, last, spare, target, draft, recurrent] = each;
    if (first > last || last > snapshot.length || last - first > kMaxLogitRows) return false;
    const bool has_state =
        recurrent && recurrent->bytes() >= recurrent_.snapshot_bytes(last - first);
    return (recurrent_.empty() ? !recurrent : has_state) &&
           target_.matches_windows(target, first, last) &&
           (draft_ ? draft_->matches_windows(draft, first, last) : draft.empty());
  };
  return snapshot.length <= length() && target_.matches_full(snapshot.target, snapshot.length) &&
         (!draft_ || draft_->matches_full(snapshot.draft, snapshot.length)) &&
         std::ranges::all_of(snapshot.checkpoints, sound);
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
  size_t bytes = target_.bytes(windows_of(checkpoints_.usable(), &Checkpoint::target));
  for (const Checkpoint& checkpoint : checkpoints_.usable()) {
    if (checkpoint.recurrent) bytes += checkpoint.recurrent->bytes();
  }
  return bytes + recurrent_.bytes();
}

size_t Sequence::draft_bytes() const {
  return draft_ ? draft_->bytes(windows_of(checkpoints_.usable(), &Checkpoint::draft)) : 0;
}

PassGuard::~PassGuard() {
  if (std::uncaught_exceptions() == exceptions_) return;
  for (const Chunk& chunk : chunks_) chunk.sequence->abandon();
}

}  // namespace draftline
