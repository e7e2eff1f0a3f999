#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/session.h"

namespace draftline {

// The prefix cache: idle sessions keep their state, so that a later prompt in the same scope can
// reuse a prefix.
class SessionPool {
 public:
  // It makes at most `size` sessions, each with that `context`, and checks `options` at once.
  SessionPool(std::shared_ptr<Engine> engine, SessionOptions options, int context, int size);

  // The session that can reuse the most of `prompt`. Fewer than `size` must be in use.
  std::shared_ptr<Session> take(std::span<const int32_t> prompt, const std::string& scope);
  void give_back(std::shared_ptr<Session> session) { idle_.push_back(std::move(session)); }
  const std::vector<std::shared_ptr<Session>>& idle() const { return idle_; }

  // The most bytes that the target's state takes in a session with memory for `positions`.
  int64_t state_bytes(int positions) const;
  // Evicts the least recently used until the rest take at most `bytes`.
  void shrink_to(int64_t bytes);

  int context() const { return context_; }
  int max_drafts() const { return max_drafts_; }

 private:
  std::shared_ptr<Session> make();

  std::shared_ptr<Engine> engine_;
  SessionOptions options_;
  int context_;
  int unmade_;
  std::vector<std::shared_ptr<Session>> idle_;  // the least recently used first
  int max_drafts_;
};

}  // namespace draftline
