#include "engine/session_pool.h"

#include <algorithm>
#include <utility>

namespace draftline {

SessionPool::SessionPool(std::shared_ptr<Engine> engine, SessionOptions options, int size)
    : engine_(std::move(engine)),
      options_(std::move(options)),
      unmade_(size),
      idle_{make()},
      context_(idle_.front()->context()),
      max_drafts_(idle_.front()->max_drafts()) {}

std::shared_ptr<Session> SessionPool::make() {
  auto session = std::make_shared<Session>(engine_, options_);
  --unmade_;
  return session;
}

std::shared_ptr<Session> SessionPool::take(std::span<const int32_t> prompt) {
  auto best = idle_.end();
  std::ptrdiff_t longest = -1;
  for (auto each = idle_.begin(); each != idle_.end(); ++each) {
    const std::vector<int32_t>& held = (*each)->tokens();
    const auto shared = std::ranges::mismatch(prompt, held).in1 - prompt.begin();
    // While sessions are left, a conversation is not overwritten for the sake of a few tokens.
    const bool worthwhile = 2 * shared >= std::min(std::ssize(held), std::ssize(prompt));
    if (shared > longest && (worthwhile || unmade_ == 0)) {
      best = each;
      longest = shared;
    }
  }
  if (best == idle_.end()) return make();
  std::shared_ptr<Session> session = std::move(*best);
  idle_.erase(best);
  return session;
}

int SessionPool::cache_extent() const {
  int total = 0;
  for (const auto& session : idle_) total += session->cache_extent();
  return total;
}

void SessionPool::shrink_to(int positions) {
  int excess = cache_extent() - positions;
  for (auto each = idle_.begin(); excess > 0 && each != idle_.end(); ++each) {
    excess -= (*each)->cache_extent();
    (*each)->reset();
  }
}

}  // namespace draftline
