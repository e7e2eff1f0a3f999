// What is kept up to date token by token, against a scan of the whole text.
#include <algorithm>
#include <map>
#include <random>

#include "cache/history.h"
#include "smoke.h"
#include "speculate/ngram.h"

namespace draftline::smoke {
namespace {

using Tokens = std::vector<int32_t>;

// Grows by fresh tokens and by copies of itself, and is cut back by a little or a lot.
struct Text {
  int vocabulary;
  std::mt19937 random;
  Tokens tokens;

  int below(int limit) { return static_cast<int>(random() % limit); }
  int length() const { return static_cast<int>(tokens.size()); }

  // Returns how many tokens stayed.
  int change() {
    const int cut = below(100) == 0 ? below(length() / 2 + 1) : below(4);
    tokens.resize(std::max(length() - cut, 0));
    const int kept = length();
    const int source = kept > 0 && below(2) == 0 ? below(kept) : -1;
    for (int i = 0, count = 1 + below(20); i < count; ++i) {
      tokens.push_back(source >= 0 ? tokens[source + i] : below(vocabulary));
    }
    return kept;
  }
};

Match scan(std::span<const int32_t> tokens) {
  Match match;
  for (size_t end = 1; end < tokens.size(); ++end) {
    const auto before = tokens.first(end);
    const auto shared =
        std::mismatch(before.rbegin(), before.rend(), tokens.rbegin()).first - before.rbegin();
    const int length = std::min(static_cast<int>(shared), kLongestMatch);
    if (length >= std::max(match.length, 2)) match = {length, tokens.subspan(end)};
  }
  return match;
}

void check_ngrams(int vocabulary) {
  Text text{vocabulary, std::mt19937(vocabulary)};
  NgramIndex index;
  std::map<int, int> lengths;
  for (int round = 0; round < 600; ++round) {
    index.rewind(text.change());
    const Match found = index.find(text.tokens, text.tokens), wanted = scan(text.tokens);
    expect(found.length == wanted.length && found.rest.data() == wanted.rest.data(), "after ",
           text.length(), " tokens it found a match of ", found.length, ", and the scan one of ",
           wanted.length);
    ++lengths[found.length];
  }
  expect(lengths.size() >= 14, "only ", lengths.size(), " lengths of match came up");
  passed("n-gram matches in a vocabulary of ", vocabulary);
}

void check_history(Backend& backend, int vocabulary) {
  Text text{vocabulary, std::mt19937(vocabulary)};
  History history(backend);
  int prompt_length = 0, longest = 0;
  for (int round = 0; round < 2000; ++round) {
    history.rewind(text.change());
    if (text.below(40) == 0) prompt_length = std::max(text.length() + 2 - text.below(90), 0);
    const std::span<const TokenCount> device = history.of(text.tokens, prompt_length);
    const auto* host =
        static_cast<const TokenCount*>(backend.fetch(device.data(), device.size_bytes()));

    std::map<int32_t, int> found, wanted;
    for (const TokenCount& seen : std::span(host, device.size()))
      found[seen.token] += seen.in_reply;
    for (int i = 0; i < text.length(); ++i) wanted[text.tokens[i]] += i >= prompt_length ? 1 : 0;
    expect(found == wanted, "the counts are wrong after ", text.length(), " tokens");
    expect(std::ssize(device) <= 2 * vocabulary + 128, "it holds ", device.size(), " entries");
    longest = std::max(longest, text.length());
  }
  expect(longest > 4 * vocabulary + 256, "the text only came to ", longest, " tokens");
  passed("penalty counts in a vocabulary of ", vocabulary);
}

}  // namespace

void check(const DeviceOptions& device) {
  for (const int vocabulary : {5, 200}) {
    check_ngrams(vocabulary);
    check_history(*open_backend(device), vocabulary);
  }
}

}  // namespace draftline::smoke
