#include "engine/ngram.h"

namespace draftline {
namespace {

constexpr int kShortestMatch = 2;

}  // namespace

Match ngram_lookup(std::span<const int32_t> tokens, int count) {
  const int length = static_cast<int>(tokens.size());
  int best = kShortestMatch - 1;
  int source = 0;
  for (int end = length - 1; end > best && best < kLongestMatch; --end) {
    int shared = 0;
    while (shared < kLongestMatch && shared < end &&
           tokens[end - 1 - shared] == tokens[length - 1 - shared]) {
      ++shared;
    }
    if (shared > best) {
      best = shared;
      source = end;
    }
  }
  if (source == 0) return {};
  Match match{best};
  // A copy that reaches the end of the text goes on through its own output.
  for (int i = 0; i < count; ++i) {
    match.drafts.push_back(tokens[source + i % (length - source)]);
  }
  return match;
}

}  // namespace draftline
