#include "engine/ngram.h"

namespace draftline {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kLongestMatch =
    16;  // longer ones predict no better, and would make the scan quadratic

}  // namespace

std::vector<int32_t> ngram_lookup(std::span<const int32_t> tokens, int count) {
  const int length = static_cast<int>(tokens.size());
  int best = kShortestMatch - 1;
  int source = 0;
  for (int end = length - 1; end > best && best < kLongestMatch; --end) {
    int match = 0;
    while (match < kLongestMatch && match < end &&
           tokens[end - 1 - match] == tokens[length - 1 - match]) {
      ++match;
    }
    if (match > best) {
      best = match;
      source = end;
    }
  }
  std::vector<int32_t> drafts;
  // A copy that reaches the end of the text goes on through its own output.
  for (int i = 0; source > 0 && i < count; ++i) {
    drafts.push_back(tokens[source + i % (length - source)]);
  }
  return drafts;
}

}  // namespace draftline
