#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

SchedulerOptions checked(SchedulerOptions options) {
  if (options.concurrency < 1 || options.concurrency > kMaxLogitRows) {
    fail(Fault::Argument, "concurrency must be from 1 to ", kMaxLogitRows, ", not ",
         options.concurrency);
  }
  if (options.cache_tokens < kPageSize) {
    fail(Fault::Argument, "cache_tokens must be at least ", kPageSize, ", not ",
         options.cache_tokens);
  }
  options.cache_tokens -= options.cache_tokens % kPageSize;
  return options;
}

SessionOptions within(int cache_tokens, const Engine& engine, SessionOptions session) {
  if (session.context && *session.context > cache_tokens) {
    fail(Fault::Argument, "a context of ", *session.context, " does not fit a cache of ",
         cache_tokens, " tokens");
  }
  if (!session.context) session.context = std::min(engine.shape().context, cache_tokens);
  return session;
}

bool ended(const std::shared_ptr<Generation>& generation) {
  return generation->finish() != Finish::Running;
}

}  // namespace

Scheduler::Scheduler(const std::shared_ptr<Engine>& engine, SchedulerOptions options,
                     SessionOptions session)
    : vocabulary_(engine->shape().vocabulary),
      options_(checked(options)),
      pool_(engine, within(options_.cache_tokens, *engine, std::move(session)),
            options_.concurrency),
      stepper_(engine, policy_, options_.padded) {}

std::shared_ptr<Generation> Scheduler::submit(std::span<const int32_t> prompt,
                                              GenerationOptions options) {
  // A sweep in every step would make a long queue quadratic.
  if (queued_.size() >= sweep_at_) {
    std::erase_if(queued_, ended);
    sweep_at_ = 2 * queued_.size() + 1;
  }
  return queued_.emplace_back(
      std::make_shared<Generation>(prompt, std::move(options), context(), vocabulary_));
}

std::vector<std::shared_ptr<Generation>> Scheduler::advance(double seconds) {
  retire();
  const Stopwatch clock;
  do {
    const std::vector<Generation*> batch = plan();
    running_ = static_cast<int>(batch.size());
    if (batch.empty()) break;
    stepper_.step(batch);
  } while (clock.seconds() < seconds && std::ranges::none_of(started_, ended));

  std::vector<std::shared_ptr<Generation>> news;
  std::ranges::copy_if(started_, std::back_inserter(news), &Generation::has_news);
  return news;
}

int Scheduler::cached_tokens() const {
  int total = pool_.cache_extent();
  for (const auto& generation : started_) total += generation->session().cache_extent();
  return total;
}

// Not done as a reply ends, since the caller may yet take its last tokens back.
void Scheduler::retire() {
  for (const auto& generation : started_) {
    if (ended(generation)) pool_.give_back(generation->release());
  }
  std::erase_if(started_, ended);
}

int Scheduler::fork_with(std::span<const int32_t> prompt, const std::string& scope) const {
  int fork = pool_.fork_with(prompt, scope);
  for (const auto& each : started_)
    if (each->scope() == scope) fork = std::max(fork, each->session().fork_with(prompt));
  return fork;
}

// What a cache may come to in the next step, from `length` tokens.
int64_t Scheduler::charge_for(size_t length) const {
  return pool_.charge(std::min(static_cast<int>(length) + pool_.max_drafts(), context()));
}

// Shares the budget out: to the next step's requests, then to those that must wait, and then to
// idle sessions.
std::vector<Generation*> Scheduler::plan() {
  std::vector<Generation*> batch;
  int64_t left = pool_.charge(options_.cache_tokens);
  bool full = false;
  const auto held = [&](const Session& session) { return pool_.charge(session.cache_extent()); };
  const auto place = [&](Generation& generation) {
    Session& session = generation.session();
    if (held(session) > left) session.evict();
    const int64_t need = std::max(held(session), charge_for(session.tokens().size()));
    full = full || need > left;
    left -= full ? held(session) : need;
    if (!full) batch.push_back(&generation);
  };

  for (const auto& generation : started_) place(*generation);
  while (!full && !queued_.empty() && std::ssize(started_) < options_.concurrency) {
    if (ended(queued_.front())) {
      queued_.pop_front();
      continue;
    }
    Generation& next = *queued_.front();
    full = charge_for(next.prompt().size()) > left;
    if (full) break;
    const int fork = fork_with(next.prompt(), next.scope());
    std::shared_ptr<Session> session = pool_.take(next.prompt(), next.scope());
    session->scope = next.scope();
    if (held(*session) > left) session->reset();
    next.start(std::move(session), fork);
    started_.push_back(std::move(queued_.front()));
    queued_.pop_front();
    place(next);
  }
  // A session that was reused keeps its pages, and they must not make others wait.
  for (const auto& generation : started_) {
    Session& session = generation->session();
    if (full && held(session) > 2 * charge_for(session.tokens().size())) session.evict();
  }
  pool_.shrink_to(left);
  return batch;
}

}  // namespace draftline
