// Keeps a sequence's token counts on the device, for the repetition, presence and frequency
// penalties.
#include "cache/history.h"

#include <algorithm>

namespace draftline {
namespace {

constexpr int kKeptUnmerged = 64;  // so that taking drafts back does not start it over

}  // namespace

std::span<const TokenCount> History::of(std::span<const int32_t> tokens, int prompt_length) {
  if (prompt_length != prompt_length_) rewind(std::min(prompt_length, prompt_length_));
  prompt_length_ = prompt_length;
  for (; length_ < std::ssize(tokens); ++length_, ++unmerged_) {
    entries_.push_back({tokens[length_], length_ >= prompt_length ? 1 : 0});
  }
  const int merged = static_cast<int>(entries_.size()) - unmerged_;
  if (unmerged_ > merged + 2 * kKeptUnmerged) merge(merged + unmerged_ - kKeptUnmerged);

  if (entries_.size() > capacity_) {
    device_ = Buffer<TokenCount>(backend_, 2 * entries_.size());
    capacity_ = 2 * entries_.size();
    uploaded_ = 0;
  }
  if (uploaded_ < entries_.size()) {
    backend_.upload(device_.data() + uploaded_, entries_.data() + uploaded_,
                    (entries_.size() - uploaded_) * sizeof(TokenCount));
    uploaded_ = entries_.size();
  }
  return {device_.data(), entries_.size()};
}

void History::rewind(int length) {
  const int dropped = std::max(length_ - length, 0);
  if (dropped > unmerged_) {
    entries_.clear();
    length_ = unmerged_ = 0;
  } else {
    entries_.resize(entries_.size() - dropped);
    length_ -= dropped;
    unmerged_ -= dropped;
  }
  uploaded_ = std::min(uploaded_, entries_.size());
}

// Leaves one entry for each token of the first `count`.
void History::merge(int count) {
  const auto end = entries_.begin() + count;
  std::ranges::sort(entries_.begin(), end, {}, &TokenCount::token);
  auto last = entries_.begin();
  for (auto each = last + 1; each != end; ++each) {
    if (each->token == last->token) {
      last->in_reply += each->in_reply;
    } else {
      *++last = *each;
    }
  }
  unmerged_ = static_cast<int>(entries_.end() - end);
  entries_.erase(last + 1, end);
  uploaded_ = 0;
}

}  // namespace draftline
