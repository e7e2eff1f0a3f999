// The suffix-matching index behind n-gram lookup.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace draftline {

inline constexpr int kLongestMatch = 64;  // a longer one is reported as this long

struct Match {
  int length = 0;                 // of the suffix that occurs in the text; 0 if none does
  std::span<const int32_t> rest;  // the text after that occurrence
};

// Finds the longest, then latest, occurrence in a text of a query's suffix, of two tokens or more.
// The time does not grow with the text: of the positions that share the query's last 2, 4, 8 or 16
// tokens, only the latest few dozen are compared.
class NgramIndex {
 public:
  // `text` must go on from that of the last call, as far as rewind() kept it. An occurrence that
  // nothing follows does not count.
  Match find(std::span<const int32_t> text, std::span<const int32_t> query);
  void rewind(int length);

 private:
  static constexpr int kLevels = 4;
  template <typename T>
  using ByLevel = std::array<T, kLevels>;

  // The hash chains' entry for the n-grams that end after some number of tokens. Entries refer to
  // each other by that number, and 0 is none.
  struct Entry {
    ByLevel<uint32_t> hashes;
    ByLevel<int32_t> previous;  // in the same bucket
  };

  static ByLevel<uint32_t> hashes_of(std::span<const int32_t> tokens);
  int32_t& latest(int level, uint32_t hash) { return latest_[hash & (latest_.size() - 1)][level]; }
  void link(int end);

  std::vector<Entry> entries_;
  std::vector<ByLevel<int32_t>> latest_;  // by bucket; a power of two of them
};

// Texts laid end to end, with an index that is built when they are first searched.
class Corpus {
 public:
  static constexpr int32_t kSeparator = -1;  // comes before each text

  size_t size() const { return tokens_.size(); }
  void add(std::span<const int32_t> text);
  void keep_last(size_t count);  // keeps its memory, so that a server's use of it levels off
  Match find(std::span<const int32_t> query) { return index_.find(tokens_, query); }

 private:
  std::vector<int32_t> tokens_;
  NgramIndex index_;
};

}  // namespace draftline
