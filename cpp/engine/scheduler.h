// The continuous-batching scheduler: admission, prefix sharing, preemption and chunked prefill.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache/prefix_cache.h"
#include "engine/request_queue.h"

namespace draftline {

struct SchedulerOptions {
  int concurrency;  // the most requests in one step
  // The most positions that all caches hold together, in whole pages. Their bytes are limited to
  // what one sequence of that length takes. By default both follow from the free memory.
  std::optional<int> cache_tokens;
  std::optional<bool> padded;  // see run_step; by default, where the device captures CUDA graphs
  // Whether anyone waits for single tokens. If not, every prefill pass is as large as can be.
  bool interactive = true;
};

// Continuous batching over one page pool and one prefix cache. docs/caching.md gives the policy.
//
// A request is queued, then started, which gives it a session, and then resident, which gives it
// memory. It may be started but not resident because an earlier one is computing its prefix, or
// because the budget is spent. Resident requests that grow evict the prefix cache, and then preempt
// later ones; computing those again gives the same bits. The earliest request can always go on.
//
// It serves one caller at a time, and so do its generations.
class Scheduler {
 public:
  Scheduler(std::shared_ptr<Engine> engine, SchedulerOptions options, SessionOptions session);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // Checks a request and queues it. Stopping the generation cancels it.
  std::shared_ptr<Generation> submit(std::span<const int32_t> prompt, GenerationOptions options);

  // Runs one step, and more until `seconds` are up or a reply ends. Returns the generations that
  // have new tokens or have ended.
  std::vector<std::shared_ptr<Generation>> advance(double seconds);

  // The prefix cache's longest entries, the most recently used first.
  std::vector<PrefixCache::Prefix> prefixes();
  // As Session::save_state and Session::load_state. Loading is false if the state does not fit.
  void save_prefix(const PrefixCache::Prefix& prefix, const ByteSink& sink);
  bool load_prefix(const PrefixCache::Prefix& prefix, std::span<const std::byte> state);

  int context() const { return context_; }
  CacheSize budget() const { return budget_; }
  CacheSize used() const { return pool_.used(); }
  // How many requests took part in the latest step.
  int running() const { return running_; }
  // Totals since its start.
  int64_t prefilled_tokens() const { return prefilled_tokens_; }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Started {
    std::shared_ptr<Generation> generation;
    std::optional<RequestQueue::Lane> lane;  // until it has run for long
    bool resident = false;
    bool was_resident = false;
    bool resumed = false;             // whether its state began as that of a cached prefix
    bool in_prompt = false;           // whether others may yet wait for what it computes
    const Started* leader = nullptr;  // it waits until that one has computed `shared` tokens
    int shared = 0;
    int64_t refused_at = -1;  // the value of memory_releases_ when there was last no memory for it
    int64_t last_turn = -1;
    int steps = 0;
    int stalled = 0;  // the steps since its prompt last got any rows

    Session& session() const { return generation->session(); }
    int computed() const { return session().sequence().computed(); }
    int pending_prefill() const { return generation->pending_prefill(); }
    // After a preemption, that includes the reply so far.
    int reusable() const {
      return generation->scoring() ? generation->reusable() : session().sequence().length() - 1;
    }
  };

  // Sessions.
  std::shared_ptr<Session> take_session(const std::string& scope);
  void give_back(std::shared_ptr<Session> session);
  bool reserve_session();
  void start_queued();
  void retire();

  // Memory.
  bool short_of_memory() const { return limit_.bytes < budget_.bytes; }
  CacheSize growth() const;
  bool evict_until(CacheSize wanted);
  void make_room();
  void admit_waiting();
  bool find_leader(Started& request);
  void release(Started& request, bool ending);
  void preempt(Started& request);
  void recover(const std::string& why);

  // Steps.
  std::vector<Started*> choose_batch();
  int prefill_rows(std::span<Started* const> batch) const;
  bool step();

  std::shared_ptr<Engine> engine_;
  SchedulerOptions options_;
  SessionOptions session_options_;
  CacheSize budget_;
  CacheSize limit_;  // the budget, or less after the device has run out of memory
  int context_;
  PagePool pool_;
  PrefixCache cache_;
  DraftPolicy policy_;
  std::shared_ptr<PastReplies> replies_ = std::make_shared<PastReplies>();
  RequestQueue queue_;
  std::list<Started> started_;  // in order of priority for memory
  std::vector<std::shared_ptr<Session>> idle_;
  int running_ = 0;
  int64_t turns_ = 0;  // counts each request in each step
  // The prompts and replies that have ended, each of which frees memory.
  int64_t memory_releases_ = 0;
  int largest_prefill_ = kPrefillUnit;  // the most prompt rows that a step has run, or one unit
  int64_t prefilled_tokens_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace draftline
