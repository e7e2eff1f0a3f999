#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/session.h"

namespace draftline {

// Sessions between requests. They keep their caches, so that a later prompt can reuse a prefix.
class SessionPool {
 public:
  // It makes at most `size` sessions, and checks `options` at once.
  SessionPool(std::shared_ptr<Engine> engine, SessionOptions options, int size);

  // The session that suits `prompt` best. Fewer than `size` must be out.
  std::shared_ptr<Session> take(std::span<const int32_t> prompt, const std::string& scope);
  void give_back(std::shared_ptr<Session> session) { idle_.push_back(std::move(session)); }

  // The furthest that `prompt` goes with an idle session's before they part.
  int fork_with(std::span<const int32_t> prompt, const std::string& scope) const;

  // Of the idle sessions, in positions.
  int cache_extent() const;
  // The most bytes that the target's state takes in a session with memory for `positions`.
  int64_t charge(int positions) const;
  // Empties the longest idle until they are charged no more than `bytes`.
  void shrink_to(int64_t bytes);

  int context() const { return context_; }
  int max_drafts() const { return max_drafts_; }

 private:
  std::shared_ptr<Session> make();

  std::shared_ptr<Engine> engine_;
  SessionOptions options_;
  int unmade_;
  std::vector<std::shared_ptr<Session>> idle_;  // the longest idle first
  int context_;
  int max_drafts_;
};

}  // namespace draftline
