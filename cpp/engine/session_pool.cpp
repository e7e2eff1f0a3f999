#include "engine/session_pool.h"

#include <algorithm>
#include <utility>

namespace draftline {

SessionPool::SessionPool(std::shared_ptr<Engine> engine, SessionOptions options, int context,
                         int size)
    : engine_(std::move(engine)),
      options_(std::move(options)),
      context_(context),
      unmade_(size),
      idle_{make()},
      max_drafts_(idle_.front()->max_drafts()) {}

std::shared_ptr<Session> SessionPool::make() {
  auto session = std::make_shared<Session>(engine_, options_, context_);
  --unmade_;
  return session;
}

std::shared_ptr<Session> SessionPool::take(std::span<const int32_t> prompt,
                                           const std::string& scope) {
  auto best = idle_.end();
  std::ptrdiff_t longest = -1;
  for (auto each = idle_.begin(); each != idle_.end(); ++each) {
    const std::vector<int32_t>& held = (*each)->tokens();
    const std::ptrdiff_t shared =
        (*each)->scope() != scope
            ? 0
            : (*each)->sequence().resumable(common_prefix_length(prompt, held));
    // While sessions are left, a conversation is not overwritten for the sake of a few tokens.
    const bool worthwhile = 2 * shared >= std::min(std::ssize(held), std::ssize(prompt));
    if (shared > longest && (worthwhile || unmade_ == 0)) {
      best = each;
      longest = shared;
    }
  }
  std::shared_ptr<Session> session = best == idle_.end() ? make() : std::move(*best);
  if (best != idle_.end()) idle_.erase(best);
  session->set_scope(scope);
  return session;
}

int64_t SessionPool::state_bytes(int positions) const {
  if (positions == 0) return 0;
  return static_cast<int64_t>(engine_->shape().target_bytes(positions, max_drafts_));
}

void SessionPool::shrink_to(int64_t bytes) {
  int64_t excess = -bytes;
  for (const auto& session : idle_) excess += state_bytes(session->cache_extent());
  for (auto each = idle_.begin(); excess > 0 && each != idle_.end(); ++each) {
    excess -= state_bytes((*each)->cache_extent());
    (*each)->reset();
  }
}

}  // namespace draftline
