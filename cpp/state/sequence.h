#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "state/kv_cache.h"

namespace draftline {

// A list of tokens and the state that models derive from it. The state may lag: tokens from
// computed() on have yet to be run.
class Sequence {
 public:
  Sequence(Backend& backend, int context, KvCache target, std::optional<KvCache> draft);

  int context() const { return context_; }
  const std::vector<int32_t>& tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int computed() const { return computed_; }
  KvCache& target_cache() { return target_; }
  KvCache* draft_cache() { return draft_ ? &*draft_ : nullptr; }

  void append(std::span<const int32_t> tokens);
  // Keeps the state that the last pass wrote for the next `rows` tokens.
  void commit(int rows) { computed_ += rows; }
  void rewind(int length);
  void reset();

  // The computed tokens in device memory, for penalties.
  const int32_t* history();

 private:
  Backend& backend_;
  int context_;
  std::vector<int32_t> tokens_;
  int computed_ = 0;
  KvCache target_;
  std::optional<KvCache> draft_;
  Buffer<int32_t> history_;
  int uploaded_ = 0;
};

}  // namespace draftline
