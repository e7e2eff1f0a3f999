#include "state/sequence.h"

#include <algorithm>
#include <utility>

namespace draftline {

Sequence::Sequence(Backend& backend, int context, KvCache target, std::optional<KvCache> draft)
    : backend_(backend), context_(context), target_(std::move(target)), draft_(std::move(draft)) {}

void Sequence::append(std::span<const int32_t> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Sequence::rewind(int length) {
  tokens_.resize(length);
  computed_ = std::min(computed_, length);
  // A draft cache is filled from the target's streams, so what it lacks the target runs again.
  if (draft_) computed_ = std::min(computed_, draft_->rewind(length));
  uploaded_ = std::min(uploaded_, computed_);
}

void Sequence::reset() {
  rewind(0);
  target_.clear();
  if (draft_) draft_->clear();
}

const int32_t* Sequence::history() {
  if (!history_.data()) history_ = Buffer<int32_t>(backend_, context_);
  if (uploaded_ < computed_) {
    backend_.upload(history_.data() + uploaded_, tokens_.data() + uploaded_,
                    (computed_ - uploaded_) * sizeof(int32_t));
    uploaded_ = computed_;
  }
  return history_.data();
}

}  // namespace draftline
