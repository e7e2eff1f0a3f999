#include "speculate/ngram.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ops/sampling.h"

namespace draftline {
namespace {

constexpr int kMostCompared = 64;  // places, at each level

int ending_of(int level) { return 2 << level; }

// How many tokens before `end` equal the text's last ones.
int shared_ending(std::span<const int32_t> tokens, int end) {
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
    for (; taken < std::min<int64_t>(ending_of(level), std::ssize(tokens)); ++taken) {
      hash = mix_counter(hash, tokens[tokens.size() - 1 - taken]);
    }
    hashes[level] = static_cast<uint32_t>(hash);
  }
  return hashes;
}

void NgramIndex::link(int end) {
  auto& [hashes, previous] = places_[end - 1];
  for (int level = 0; level < kLevels; ++level) {
    previous[level] = std::exchange(latest(level, hashes[level]), end);
  }
}

void NgramIndex::rewind(int length) {
  for (; std::ssize(places_) > length; places_.pop_back()) {
    const auto& [hashes, previous] = places_.back();
    for (int level = 0; level < kLevels; ++level) latest(level, hashes[level]) = previous[level];
  }
}

Match NgramIndex::find(std::span<const int32_t> tokens, int count) {
  const int length = static_cast<int>(tokens.size());
  if (length == 0) return {};
  rewind(length - 1);
  if (latest_.size() < tokens.size()) {
    latest_.assign(std::bit_ceil(tokens.size()), {});
    for (int end = 1; end <= std::ssize(places_); ++end) link(end);
  }
  for (int end = static_cast<int>(places_.size()) + 1; end < length; ++end) {
    places_.push_back({hashes_of(tokens.first(end))});
    link(end);
  }

  const ByLevel<uint32_t> hashes = hashes_of(tokens);
  Match match;
  int source = 0;
  for (int level = kLevels - 1; level >= 0 && source == 0; --level) {
    int end = latest(level, hashes[level]);
    for (int left = kMostCompared; left > 0 && end > 0 && match.length < kLongestMatch; --left) {
      const int shared = shared_ending(tokens, end);
      if (shared >= ending_of(level) && shared > match.length) match.length = shared, source = end;
      end = places_[end - 1].previous[level];
    }
  }
  // A copy that reaches the end of the text goes on through its own output.
  for (int i = 0; source > 0 && i < count; ++i) {
    match.drafts.push_back(tokens[source + i % (length - source)]);
  }
  return match;
}

}  // namespace draftline
