// The placement and eviction of checkpoints: copies of the sliding-window and recurrent state,
// which later tokens overwrite (see snapshot.h). This is bookkeeping on the host; Sequence makes
// the copies.
#include "cache/checkpoints.h"

#include <algorithm>
#include <utility>

#include "cache/layout.h"

namespace draftline {
namespace {

constexpr size_t kMostCheckpoints = 32;
constexpr int kQuestionTokens = 2 * kPageSize;  // the guessed length of a last question

// The least distance from the previous checkpoint, when `following` tokens come after this one.
int spacing(int least, int following) { return std::max(least, following / 4); }

}  // namespace

std::vector<int> likely_edits(std::span<const int32_t> prompt, int computed,
                              std::span<const int32_t> turn_ends, int max_rows) {
  // A model with checkpoints has long passes only if its experts are offloaded. A short pass then
  // takes almost as long as a full one.
  const int least = max_rows == kMaxLongRows ? max_rows : kPageSize;
  std::vector<int> positions;
  const int length = static_cast<int>(prompt.size());
  int previous = computed;
  // A checkpoint stands kPromptTail later, so that it also covers the next turn's header.
  for (int position = computed + kPromptTail + 1; position < length - 1; ++position) {
    if (std::ranges::find(turn_ends, prompt[position - kPromptTail - 1]) == turn_ends.end()) {
      continue;
    }
    // The first turn is the system message, which other conversations are likely to share.
    if (position - previous < spacing(least, previous == 0 ? 0 : length - position)) continue;
    positions.push_back(previous = position);
  }
  if (length - previous >= 8 * least) positions.push_back(length - kQuestionTokens);
  return positions;
}

int Checkpoints::resumable(int position) const {
  int reached = 0;
  for (const Checkpoint& each : usable()) {
    if (each.first <= position) reached = std::max(reached, std::min(each.last, position));
  }
  return reached;
}

const Checkpoint* Checkpoints::covering(int position) const {
  for (const Checkpoint& each : usable()) {
    if (each.first <= position && position <= each.last) return &each;
  }
  return nullptr;
}

int Checkpoints::latest(int position) const {
  return std::max(resumable(position), handed_over_ <= position ? handed_over_ : 0);
}

// Recomputing less than a page takes about as long as decoding one token, so it needs no
// checkpoint. The limit is lower at a branch, where many prompts would each repeat that work.
bool Checkpoints::worthwhile(int position, CheckpointReason reason) const {
  return position - latest(position) >=
         (reason == CheckpointReason::Branch ? kPromptTail : kPageSize);
}

bool Checkpoints::overdue(int position, int pending) const {
  return pending > kPageSize &&
         position - latest(position) >= spacing(kMaxRows - kPageSize, pending);
}

void Checkpoints::plan(int position, CheckpointReason reason) {
  CheckpointReason& planned = planned_[position];
  planned = std::max(planned, reason);
  if (reason == CheckpointReason::Branch) branch_ = position;
}

int Checkpoints::rows_until_planned(int computed, int rows) const {
  const auto end = planned_.lower_bound(computed + std::max(rows, 1));
  for (auto each = planned_.upper_bound(computed); each != end; ++each) {
    // The checkpoint that is due now has yet to be taken, and would serve a position this near.
    if (planned_.contains(computed) && each->first - computed < kPromptTail) continue;
    if (worthwhile(each->first, each->second)) return each->first - computed;
  }
  return rows;
}

std::optional<CheckpointReason> Checkpoints::reach(int position) {
  planned_.erase(planned_.begin(), planned_.lower_bound(position));
  const auto due = planned_.extract(position);
  return due ? std::optional(due.mapped()) : std::nullopt;
}

void Checkpoints::rewind(int position) {
  while (usable_ > 0 && taken_[usable_ - 1].first > position) --usable_;
  for (Checkpoint& each : std::span(taken_).first(usable_)) {
    each.last = std::min(each.last, position);
  }
  if (handed_over_ > position) handed_over_ = 0;
}

// Evicts the checkpoint with the lowest ratio of the tokens that it saves to the tokens after it,
// which an edit there would recompute anyway. The checkpoint of a shared prefix is kept for as long
// as that prefix is over a quarter of the sequence.
void Checkpoints::make_room(size_t bytes, int length) {
  free_unusable();
  if (taken_.empty()) return;
  size_t each = 1;
  for (const Block* block : taken_.back().blocks()) each += (*block)->bytes();
  const auto usefulness = [&](const Checkpoint& checkpoint) {
    const int previous = &checkpoint == taken_.data() ? 0 : (&checkpoint)[-1].last;
    const bool opening = checkpoint.first <= branch_ && branch_ <= checkpoint.last;
    if (opening && 4 * branch_ > length) return static_cast<double>(length);
    return static_cast<double>(checkpoint.last - previous) / (length + 1 - checkpoint.last);
  };
  while (taken_.size() >= std::clamp<size_t>(bytes / each, kCheckpoints, kMostCheckpoints)) {
    taken_.erase(std::ranges::min_element(taken_, {}, usefulness));
  }
  usable_ = taken_.size();
}

void Checkpoints::add(Checkpoint checkpoint) {
  free_unusable();
  taken_.push_back(std::move(checkpoint));
  ++usable_;
}

void Checkpoints::assign(std::vector<Checkpoint> checkpoints) {
  *this = {};
  taken_ = std::move(checkpoints);
  std::ranges::stable_sort(taken_, {}, &Checkpoint::first);
  usable_ = taken_.size();
}

void Checkpoints::hand_over() {
  if (usable_ > 0) handed_over_ = taken_[usable_ - 1].last;
  taken_.clear();
  usable_ = 0;
}

}  // namespace draftline
