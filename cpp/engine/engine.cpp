#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "engine/fit.h"

namespace draftline {

Engine::Engine(std::shared_ptr<Backend> backend, Loaded<Target> target, size_t workspace_bytes,
               const Offloaded& offloaded)
    : backend_(std::move(backend)),
      runner_(*backend_, std::move(target)),
      workspace_bytes_(workspace_bytes),
      offloaded_(offloaded) {}

size_t Engine::reserve() const {
  return workspace_bytes_ - std::min(backend_->workspace_bytes(), workspace_bytes_) +
         graph_reserve(*backend_);
}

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
  check_fits(
      *backend_, concat("a context of ", context, " tokens"), context,
      [&](int length) { return reserve() + cache_bytes(length, with_drafter); },
      backend_->offloading() ? ", unless the model is loaded with that context" : "");
}

size_t Engine::spare_memory() {
  const std::scoped_lock lock(mutex_);
  return (std::max(backend_->free_memory(), reserve()) - reserve()) / 10 * 9;
}

int Engine::spare_context() {
  return longest_context(spare_memory(), shape().context,
                         [&](int length) { return cache_bytes(length, true); });
}

ExpertReads Engine::expert_reads() {
  const std::scoped_lock lock(mutex_);
  return runner_.expert_reads();
}

}  // namespace draftline
