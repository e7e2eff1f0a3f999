#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/generation.h"
#include "engine/session_pool.h"

namespace draftline {

struct SchedulerOptions {
  int concurrency;  // the most requests in one step
  // The most positions that their caches hold together, in whole pages. By default it is two
  // contexts and at least 32,768, or as many as the free memory affords if that is less.
  std::optional<int> cache_tokens;
  std::optional<bool> padded;  // see run_step; by default, where the device captures CUDA graphs
};

// Continuous batching: requests join and leave between steps, in order of arrival.
//
// The budget is what one sequence of cache_tokens takes, and each request's sliding windows,
// recurrent state and checkpoints count against it too.
//
// Memory is granted as replies grow. When the budget is spent, the latest arrivals wait, and are
// preempted if earlier ones need their pages; computing those again later gives the same bits. No
// context exceeds the budget, so the earliest request can always go on.
//
// It serves one caller at a time, and so do its generations.
class Scheduler {
 public:
  Scheduler(const std::shared_ptr<Engine>& engine, SchedulerOptions options,
            const SessionOptions& session);

  // Checks a request and queues it. Stopping the generation cancels it.
  std::shared_ptr<Generation> submit(std::span<const int32_t> prompt, GenerationOptions options);

  // Runs one step, and more until `seconds` are up or a reply ends. Returns the generations that
  // have new tokens or have ended.
  std::vector<std::shared_ptr<Generation>> advance(double seconds);

  int context() const { return pool_.context(); }
  int cache_tokens() const { return cache_tokens_; }
  // How many requests took part in the latest step.
  int running() const { return running_; }
  int cached_tokens() const;

 private:
  std::vector<const Session*> sessions() const;
  void retire();
  std::vector<Generation*> plan();
  int shared_prefix(std::span<const int32_t> prompt, const std::string& scope) const;
  int64_t bytes_after_step(size_t length) const;

  int vocabulary_;
  int concurrency_;
  int cache_tokens_;
  SessionPool pool_;
  DraftPolicy policy_;
  std::shared_ptr<PastReplies> replies_ = std::make_shared<PastReplies>();
  // In order of arrival: those that have a session, then those that have none.
  std::vector<std::shared_ptr<Generation>> started_;
  std::deque<std::shared_ptr<Generation>> queued_;
  size_t sweep_at_ = 0;  // the length at which the queue is next rid of cancelled requests
  int running_ = 0;
};

}  // namespace draftline
