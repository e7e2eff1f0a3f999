#include "engine/constraint.h"

#include <algorithm>
#include <utility>

#include "cache/sequence.h"

namespace draftline {

ConstrainedReply::ConstrainedReply(std::shared_ptr<Constraint> constraint, int vocabulary)
    : constraint_(std::move(constraint)), vocabulary_(vocabulary), words_(mask_words(vocabulary)) {}

void ConstrainedReply::append(std::span<const int32_t> tokens) {
  uncommitted_.insert(uncommitted_.end(), tokens.begin(), tokens.end());
  behind_ = true;
}

// Here and in fill_masks(), the constraint is put back only if its call returns.
void ConstrainedReply::catch_up() {
  if (!std::exchange(behind_, false)) return;
  forced_.clear();
  std::shared_ptr<Constraint> constraint = std::exchange(constraint_, nullptr);
  if (!constraint) return;
  std::vector<int32_t> forced = constraint->commit(std::exchange(uncommitted_, {}));
  check_ids(forced, vocabulary_, "the constraint's token id");
  forced_ = std::move(forced);
  constraint_ = std::move(constraint);
}

std::span<const uint32_t> ConstrainedReply::reserve_masks(int rows) {
  masks_.resize(rows * words_);
  return masks_;
}

void ConstrainedReply::fill_masks(std::span<const int32_t> drafts) {
  std::shared_ptr<Constraint> constraint = std::exchange(constraint_, nullptr);
  if (constraint) {
    constraint->fill_masks(drafts.first(masks_.size() / words_ - 1), masks_);
  } else {
    std::ranges::fill(masks_, 0);
  }
  constraint_ = std::move(constraint);
}

std::span<const uint32_t> ConstrainedReply::mask(size_t row) const {
  return std::span(masks_).subspan(row * words_, words_);
}

}  // namespace draftline
