#include "speculate/past_replies.h"

#include <algorithm>

namespace draftline {

// In tokens. The constant bounds the number of scopes.
size_t PastReplies::cost(const Scopes::value_type& scope) {
  return scope.second.replies.size() + scope.first.size() + 128;
}

Corpus* PastReplies::find(const std::string& scope) {
  const auto found = scopes_.find(scope);
  return found == scopes_.end() ? nullptr : &found->second.replies;
}

void PastReplies::add(const std::string& scope, std::span<const int32_t> reply) {
  const auto [own, created] = scopes_.try_emplace(scope);
  Corpus& replies = own->second.replies;
  if (!created) total_ -= cost(*own);
  replies.add(reply);
  if (replies.size() > kScopeTokens) replies.keep_last(kScopeTokens / 2);
  own->second.last_added = ++added_;
  total_ += cost(*own);
  while (total_ > kTotalTokens) {
    const auto stalest = std::ranges::min_element(
        scopes_, {}, [](const Scopes::value_type& each) { return each.second.last_added; });
    total_ -= cost(*stalest);
    scopes_.erase(stalest);
  }
}

}  // namespace draftline
