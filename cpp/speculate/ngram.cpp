#include "speculate/ngram.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ops/sampling.h"

namespace draftline {
namespace {

constexpr int kMostCompared = 64;  // occurrences, at each level

int ngram_size(int level) { return 2 << level; }

// How many tokens before `end` equal the text's last ones.
int common_suffix(std::span<const int32_t> tokens, int end) {
  int shared = 0;
  while (shared < std::min(kLongestMatch, end) &&
         tokens[end - 1 - shared] == tokens[tokens.size() - 1 - shared]) {
    ++shared;
  }
  return shared;
}

}  // namespace

NgramIndex::ByLevel<uint32_t> NgramIndex::hashes_of(std::span<const int32_t> tokens) {
  static_assert(2 << (kLevels - 1) == kLongestMatch);
  ByLevel<uint32_t> hashes{};
  uint64_t hash = 0;
  for (int level = 0, taken = 0; level < kLevels; ++level) {
    for (; taken < std::min<int64_t>(ngram_size(level), std::ssize(tokens)); ++taken) {
      hash = mix_counter(hash, tokens[tokens.size() - 1 - taken]);
    }
    hashes[level] = static_cast<uint32_t>(hash);
  }
  return hashes;
}

void NgramIndex::link(int end) {
  auto& [hashes, previous] = entries_[end - 1];
  for (int level = 0; level < kLevels; ++level) {
    previous[level] = std::exchange(latest(level, hashes[level]), end);
  }
}

void NgramIndex::rewind(int length) {
  for (; std::ssize(entries_) > length; entries_.pop_back()) {
    const auto& [hashes, previous] = entries_.back();
    for (int level = 0; level < kLevels; ++level) latest(level, hashes[level]) = previous[level];
  }
}

Match NgramIndex::find(std::span<const int32_t> tokens, int count) {
  const int length = static_cast<int>(tokens.size());
  if (length == 0) return {};
  rewind(length - 1);
  if (latest_.size() < tokens.size()) {
    latest_.assign(std::bit_ceil(tokens.size()), {});
    for (int end = 1; end <= std::ssize(entries_); ++end) link(end);
  }
  for (int end = static_cast<int>(entries_.size()) + 1; end < length; ++end) {
    entries_.push_back({hashes_of(tokens.first(end))});
    link(end);
  }

  const ByLevel<uint32_t> hashes = hashes_of(tokens);
  Match match;
  int source = 0;
  for (int level = kLevels - 1; level >= 0 && source == 0; --level) {
    int end = latest(level, hashes[level]);
    for (int left = kMostCompared; left > 0 && end > 0 && match.length < kLongestMatch; --left) {
      const int shared = common_suffix(tokens, end);
      if (shared >= ngram_size(level) && shared > match.length) match.length = shared, source = end;
      end = entries_[end - 1].previous[level];
    }
  }
  // A copy that reaches the end of the text goes on through its own output.
  for (int i = 0; source > 0 && i < count; ++i) {
    match.drafts.push_back(tokens[source + i % (length - source)]);
  }
  return match;
}

}  // namespace draftline
