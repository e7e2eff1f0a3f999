#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "engine/session_pool.h"
#include "engine/stepper.h"

namespace draftline {

struct SchedulerOptions {
  int concurrency;   // the most requests in one step
  int cache_tokens;  // the most positions that their caches hold together, in whole pages
  bool padded;       // see Stepper
};

// Continuous batching: requests join and leave between steps, in order of arrival.
//
// The budget is what one sequence of cache_tokens takes, and each request is charged for its own
// windows, recurrent state and checkpoints too.
//
// Memory is granted as replies grow. When the budget is spent, the latest arrivals wait, and give
// their pages up if earlier ones need them; computing them again later gives the same bits. No
// context exceeds the budget, so the earliest request can always go on.
//
// It serves one caller at a time, and so do its generations.
class Scheduler {
 public:
  Scheduler(const std::shared_ptr<Engine>& engine, SchedulerOptions options,
            SessionOptions session);

  // Checks a request and queues it. Stopping the generation cancels it.
  std::shared_ptr<Generation> submit(std::span<const int32_t> prompt, GenerationOptions options);

  // Runs one step, and more until `seconds` are up or a reply ends. Returns the generations that
  // have new tokens or have ended.
  std::vector<std::shared_ptr<Generation>> advance(double seconds);

  int context() const { return pool_.context(); }
  // How many requests took part in the latest step.
  int running() const { return running_; }
  int cached_tokens() const;

 private:
  void retire();
  std::vector<Generation*> plan();
  int fork_with(std::span<const int32_t> prompt, const std::string& scope) const;
  int64_t charge_for(size_t length) const;

  int vocabulary_;
  SchedulerOptions options_;
  SessionPool pool_;
  DraftPolicy policy_;
  Stepper stepper_;
  // In order of arrival: those that have a session, then those that have none.
  std::vector<std::shared_ptr<Generation>> started_;
  std::deque<std::shared_ptr<Generation>> queued_;
  size_t sweep_at_ = 0;  // the length at which the queue is next rid of cancelled requests
  int running_ = 0;
};

}  // namespace draftline
