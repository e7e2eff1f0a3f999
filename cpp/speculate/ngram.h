#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace draftline {

inline constexpr int kLongestMatch = 16;

struct Match {
  int length = 0;               // of the suffix that occurred before; 0 if none did
  std::vector<int32_t> drafts;  // what followed it
};

// Finds the longest, then latest, earlier occurrence of a text's suffix, of two tokens or more. The
// time does not grow with the text: of the positions that share its last 2, 4, 8 or 16 tokens, only
// the latest few dozen are compared.
class NgramIndex {
 public:
  // `tokens` must go on from those of the last call, as far as rewind() kept them.
  Match find(std::span<const int32_t> tokens, int count);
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

}  // namespace draftline
