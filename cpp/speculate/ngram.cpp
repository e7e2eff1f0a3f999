#include "speculate/ngram.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ops/sampling.h"

namespace draftline {
namespace {

constexpr int kMostCompared = 64;  // occurrences, at each level

int ngram_size(int level) { return 2 << level; }

// The length of the suffix that the two share, up to kLongestMatch.
int common_suffix(std::span<const int32_t> text, std::span<const int32_t> query) {
  query = query.last(std::min<size_t>(query.size(), kLongestMatch));
  const auto shared = std::mismatch(query.rbegin(), query.rend(), text.rbegin(), text.rend()).first;
  return static_cast<int>(shared - query.rbegin());
}

}  // namespace

NgramIndex::ByLevel<uint32_t> NgramIndex::hashes_of(std::span<const int32_t> tokens) {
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

Match NgramIndex::find(std::span<const int32_t> text, std::span<const int32_t> query) {
  const int length = static_cast<int>(text.size());
  if (length == 0) return {};
  rewind(length - 1);
  if (latest_.size() < text.size()) {
    latest_.assign(std::bit_ceil(text.size()), {});
    for (int end = 1; end <= std::ssize(entries_); ++end) link(end);
  }
  for (int end = static_cast<int>(entries_.size()) + 1; end < length; ++end) {
    entries_.push_back({hashes_of(text.first(end))});
    link(end);
  }

  const ByLevel<uint32_t> hashes = hashes_of(query);
  Match match;
  for (int level = kLevels - 1; level >= 0 && match.length == 0; --level) {
    int end = latest(level, hashes[level]);
    for (int left = kMostCompared; left > 0 && end > 0 && match.length < kLongestMatch; --left) {
      const int shared = common_suffix(text.first(end), query);
      if (shared >= ngram_size(level) && shared > match.length) match = {shared, text.subspan(end)};
      end = entries_[end - 1].previous[level];
    }
  }
  return match;
}

void Corpus::add(std::span<const int32_t> text) {
  tokens_.push_back(kSeparator);
  tokens_.insert(tokens_.end(), text.begin(), text.end());
}

void Corpus::keep_last(size_t count) {
  tokens_.erase(tokens_.begin(), tokens_.end() - static_cast<ptrdiff_t>(count));
  index_.rewind(0);
}

}  // namespace draftline
