#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace draftline {

inline constexpr int kLongestMatch = 16;  // longer ones would make the scan quadratic

struct Match {
  int length = 0;               // of the ending that occurred before; 0 if none did
  std::vector<int32_t> drafts;  // what followed it
};

// Finds the longest, then latest, earlier occurrence of the text's ending, of two tokens or more.
Match ngram_lookup(std::span<const int32_t> tokens, int count);

}  // namespace draftline
