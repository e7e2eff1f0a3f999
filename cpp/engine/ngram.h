#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace draftline {

// Proposes what followed the longest, then latest, earlier occurrence of the text's ending. Empty
// if not even the last two tokens have occurred before.
std::vector<int32_t> ngram_lookup(std::span<const int32_t> tokens, int count);

}  // namespace draftline
