#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "speculate/ngram.h"

namespace draftline {

// The latest replies in each cache scope, for n-gram lookup. A match shows in a reply's speed and
// trace, so no scope sees another's.
class PastReplies {
 public:
  static constexpr size_t kScopeTokens = size_t{1} << 17;  // past this, the older half goes
  static constexpr size_t kTotalTokens = size_t{1} << 19;  // past this, the stalest scopes go

  // Null if the scope has none. Valid until the next add().
  Corpus* find(const std::string& scope);
  void add(const std::string& scope, std::span<const int32_t> reply);

 private:
  struct Scope {
    Corpus replies;
    int64_t last_added = 0;
  };
  using Scopes = std::map<std::string, Scope>;

  static size_t cost(const Scopes::value_type& scope);

  Scopes scopes_;
  size_t total_ = 0;  // of the scopes' costs
  int64_t added_ = 0;
};

}  // namespace draftline
