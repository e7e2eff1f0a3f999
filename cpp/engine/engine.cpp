#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "engine/fit.h"

namespace draftline {

Engine::Engine(std::shared_ptr<Backend> backend, Loaded<Target> target, size_t workspace_bytes)
    : backend_(std::move(backend)),
      runner_(*backend_, std::move(target)),
      reserve_(workspace_bytes + graph_reserve(*backend_)) {}

size_t Engine::cache_bytes(int length, bool with_drafter) const {
  if (!with_drafter || !drafter_) return shape().target_bytes(length, 0);
  return shape().target_bytes(length, drafter_->max_drafts(true)) + drafter_->state_bytes(length);
}

void Engine::check_context(int context, bool with_drafter) {
  if (context < 1 || context > shape().context) {
    fail(Fault::Argument, "context must be from 1 to this model's ", shape().context, ", not ",
         context);
  }
  const std::scoped_lock lock(mutex_);
  check_fits(*backend_, concat("a context of ", context, " tokens"), context,
             [&](int length) { return reserve_ + cache_bytes(length, with_drafter); });
}

size_t Engine::spare_memory() {
  const std::scoped_lock lock(mutex_);
  return std::max(backend_->free_memory() / 10 * 9, reserve_) - reserve_;
}

}  // namespace draftline
