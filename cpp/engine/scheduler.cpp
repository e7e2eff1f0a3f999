#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/stopwatch.h"
#include "engine/decode_loop.h"

namespace draftline {
namespace {

constexpr int kLeastDefaultTokens = 32768;

int checked_concurrency(int concurrency) {
  if (concurrency < 1 || concurrency > kMaxLogitRows) {
    fail(Fault::Argument, "concurrency must be from 1 to ", kMaxLogitRows, ", not ", concurrency);
  }
  return concurrency;
}

// Checks the budget, or chooses one, and checks an explicit context against it and the memory.
int cache_budget(Engine& engine, std::optional<int> given, const SessionOptions& session) {
  const bool with_drafter = session.source == DraftSource::Model;
  const int context = session.context.value_or(1);
  if (given && *given < kPageSize) {
    fail(Fault::Argument, "cache_tokens must be at least ", kPageSize, ", not ", *given);
  }
  if (given) *given -= *given % kPageSize;
  if (given && context > *given) {
    fail(Fault::Argument, "a context of ", context, " does not fit a cache of ", *given, " tokens");
  }
  if (session.context) engine.check_context(context, with_drafter);
  if (given) return *given;
  const int wanted = std::max(2 * engine.shape().context, kLeastDefaultTokens);
  const int affordable = engine.affordable_tokens(wanted, with_drafter);
  return std::max(affordable - affordable % kPageSize, round_up(context, kPageSize));
}

bool ended(const std::shared_ptr<Generation>& generation) {
  return generation->finish() != Finish::Running;
}

}  // namespace

Scheduler::Scheduler(const std::shared_ptr<Engine>& engine, SchedulerOptions options,
                     const SessionOptions& session)
    : vocabulary_(engine->shape().vocabulary),
      concurrency_(checked_concurrency(options.concurrency)),
      cache_tokens_(cache_budget(*engine, options.cache_tokens, session)),
      pool_(engine, session,
            session.context.value_or(std::min(engine->shape().context, cache_tokens_)),
            concurrency_),
      policy_(options.padded.value_or(engine->backend().captures_graphs())) {}

std::shared_ptr<Generation> Scheduler::submit(std::span<const int32_t> prompt,
                                              GenerationOptions options) {
  // A sweep in every step would make a long queue quadratic.
  if (queued_.size() >= sweep_at_) {
    std::erase_if(queued_, ended);
    sweep_at_ = 2 * queued_.size() + 1;
  }
  options.past_replies = replies_;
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
    run_step(batch, policy_);
  } while (clock.seconds() < seconds && std::ranges::none_of(started_, ended));

  std::vector<std::shared_ptr<Generation>> updated;
  std::ranges::copy_if(started_, std::back_inserter(updated), &Generation::has_output);
  return updated;
}

// Those of the prefix cache, and those in use.
std::vector<const Session*> Scheduler::sessions() const {
  std::vector<const Session*> all;
  all.reserve(concurrency_);
  for (const auto& session : pool_.idle()) all.push_back(session.get());
  for (const auto& generation : started_) all.push_back(&generation->session());
  return all;
}

int Scheduler::cached_tokens() const {
  int total = 0;
  for (const Session* session : sessions()) total += session->cache_extent();
  return total;
}

// Not done as a reply ends, since the caller may yet take its last tokens back.
void Scheduler::retire() {
  for (const auto& generation : started_) {
    if (ended(generation)) pool_.give_back(generation->release());
  }
  std::erase_if(started_, ended);
}

int Scheduler::shared_prefix(std::span<const int32_t> prompt, const std::string& scope) const {
  int longest = 0;
  for (const Session* session : sessions()) {
    if (session->scope() == scope) longest = std::max(longest, session->shared_prefix(prompt));
  }
  return longest;
}

// The most that the state of `length` tokens takes after one more step.
int64_t Scheduler::bytes_after_step(size_t length) const {
  return pool_.state_bytes(std::min(static_cast<int>(length) + pool_.max_drafts(), context()));
}

// Shares the budget out: to the next step's requests, then to those that must wait, and then to
// idle sessions.
std::vector<Generation*> Scheduler::plan() {
  std::vector<Generation*> batch;
  int64_t left = pool_.state_bytes(cache_tokens_);
  bool full = false;
  const auto held = [&](const Session& session) {
    return pool_.state_bytes(session.cache_extent());
  };
  const auto place = [&](Generation& generation) {
    Session& session = generation.session();
    if (held(session) > left) session.evict();
    const int64_t need = std::max(held(session), bytes_after_step(session.tokens().size()));
    full = full || need > left;
    left -= full ? held(session) : need;
    if (!full) batch.push_back(&generation);
  };

  for (const auto& generation : started_) place(*generation);
  while (!full && !queued_.empty() && std::ssize(started_) < concurrency_) {
    if (ended(queued_.front())) {
      queued_.pop_front();
      continue;
    }
    Generation& next = *queued_.front();
    full = bytes_after_step(next.prompt().size()) > left;
    if (full) break;
    const int shared = shared_prefix(next.prompt(), next.scope());
    std::shared_ptr<Session> session = pool_.take(next.prompt(), next.scope());
    if (held(*session) > left) session->reset();
    next.start(std::move(session), shared);
    started_.push_back(std::move(queued_.front()));
    queued_.pop_front();
    place(next);
  }
  // A session that was reused keeps its pages, and they must not make others wait.
  for (const auto& generation : started_) {
    Session& session = generation->session();
    if (full && held(session) > 2 * bytes_after_step(session.tokens().size())) session.evict();
  }
  pool_.shrink_to(left);
  return batch;
}

}  // namespace draftline
