// Continuous batching: chooses each step's requests, and makes room for them by evicting from the
// prefix cache and then by preempting. It changes sessions, the page pool and the prefix cache, and
// leaves forward passes to decode_loop.h.
//
// A request is resident while it holds cache memory. Its leader is a resident request that is
// prefilling a prefix which both share. A lane is a class of requests under fair queuing
// (request_queue.h).
#include "engine/scheduler.h"

#include <algorithm>
#include <new>
#include <utility>

#include "core/stopwatch.h"
#include "engine/decode_loop.h"
#include "engine/fit.h"

namespace draftline {
namespace {

constexpr int kLeastDefaultTokens = 32768;
constexpr int kMostDefaultTokens = 1 << 28;
// After this many steps a request no longer keeps the later ones of its lane from starting.
constexpr int kLongRun = 256;
// A request waits for another's prefill only to save at least this many tokens.
constexpr int kWorthWaiting = 16;
// The earliest prompt gets rows after at most this many steps in which shorter ones took them all.
constexpr int kMostStalled = 3;
// On a CPU a pass takes time in proportion to its rows, and every other request waits for it.
constexpr int kCpuChunk = 64;

SchedulerOptions checked(SchedulerOptions options) {
  if (options.concurrency < 1 || options.concurrency > kMaxLogitRows) {
    fail(Fault::Argument, "concurrency must be from 1 to ", kMaxLogitRows, ", not ",
         options.concurrency);
  }
  if (options.cache_tokens && *options.cache_tokens < kPageSize) {
    fail(Fault::Argument, "cache_tokens must be at least ", kPageSize, ", not ",
         *options.cache_tokens);
  }
  if (options.cache_tokens) *options.cache_tokens -= *options.cache_tokens % kPageSize;
  return options;
}

// Also checks an explicit context against the budget and the memory.
CacheSize cache_budget(Engine& engine, std::optional<int> given, const SessionOptions& session) {
  const bool with_drafter = session.source == DraftSource::Model;
  const auto bytes_for = [&](int length) { return engine.cache_bytes(length, with_drafter); };
  const int context = session.context.value_or(1);
  if (given && context > *given) {
    fail(Fault::Argument, "a context of ", context, " does not fit a cache of ", *given, " tokens");
  }
  if (session.context) engine.check_context(context, with_drafter);
  if (given) return {static_cast<int64_t>(bytes_for(*given)), *given};

  size_t bytes = engine.spare_memory();
  if (!engine.backend().is_gpu()) {
    // Other programs need the host's memory too.
    const int wanted = std::max(2 * engine.shape().context, kLeastDefaultTokens);
    bytes = std::clamp(bytes_for(wanted), bytes / 4, bytes);
  }
  const int affordable = longest_context(bytes, kMostDefaultTokens, bytes_for);
  const int tokens = std::max(affordable - affordable % kPageSize, round_up(context, kPageSize));
  return {static_cast<int64_t>(std::max(bytes, bytes_for(tokens))), tokens};
}

}  // namespace

Scheduler::Scheduler(std::shared_ptr<Engine> engine, SchedulerOptions options,
                     SessionOptions session)
    : engine_(std::move(engine)),
      options_(checked(options)),
      session_options_(std::move(session)),
      budget_(cache_budget(*engine_, options_.cache_tokens, session_options_)),
      limit_(budget_),
      context_(session_options_.context.value_or(
          std::min(engine_->shape().context, static_cast<int>(budget_.tokens)))),
      pool_(engine_->runner().backend()),
      cache_(budget_),
      policy_(options_.padded.value_or(engine_->backend().captures_graphs())) {
  give_back(take_session({}));  // checks the session's options
}

Scheduler::~Scheduler() {
  const std::scoped_lock lock(engine_->mutex());
  cache_.clear();
}

std::shared_ptr<Generation> Scheduler::submit(std::span<const int32_t> prompt,
                                              GenerationOptions options) {
  options.past_replies = replies_;
  auto generation = std::make_shared<Generation>(prompt, std::move(options), context_,
                                                 engine_->shape().vocabulary);
  queue_.push(generation);
  return generation;
}

std::vector<std::shared_ptr<Generation>> Scheduler::advance(double seconds) {
  const auto ended = [](const Started& each) {
    return each.generation->finish() != Finish::Running;
  };
  retire();
  const Stopwatch clock;
  for (bool again = true; again;) {
    try {
      again = step() && clock.seconds() < seconds;
    } catch (const Error& error) {
      if (error.fault() != Fault::Device) throw;
      recover(error.what());
    } catch (const std::bad_alloc&) {
      recover("out of memory");
    }
    again = again && std::ranges::none_of(started_, ended);
  }

  std::vector<std::shared_ptr<Generation>> updated;
  for (const Started& each : started_) {
    if (each.generation->has_output()) updated.push_back(each.generation);
  }
  return updated;
}

// Sessions.

std::shared_ptr<Session> Scheduler::take_session(const std::string& scope) {
  if (idle_.empty()) {
    idle_.push_back(std::make_shared<Session>(engine_, session_options_, context_, &pool_));
  }
  std::shared_ptr<Session> session = std::move(idle_.back());
  idle_.pop_back();
  session->set_scope(scope);
  return session;
}

void Scheduler::give_back(std::shared_ptr<Session> session) {
  session->reset();
  idle_.push_back(std::move(session));
}

// Makes sure that there is an idle session. False if the device has no memory for another, in which
// case the queue waits for that of a started request.
bool Scheduler::reserve_session() {
  try {
    if (idle_.empty()) give_back(take_session({}));
    return true;
  } catch (const Error& error) {
    if (error.fault() != Fault::Device || started_.empty()) throw;
    return false;
  }
}

// Beyond the concurrency a few more may start, one for each lane that has none. They then all take
// turns. Half of those places are kept for requests that are sure to be short.
void Scheduler::start_queued() {
  using enum RequestQueue::Eligible;
  const int extra = ceil_div(options_.concurrency, 4);
  while (std::ssize(started_) < options_.concurrency + 2 * extra) {
    const auto over = std::ssize(started_) - options_.concurrency;
    if (!reserve_session()) return;  // first, so that a failure loses no request
    std::optional<RequestQueue::Next> next = queue_.pop(over < 0       ? All
                                                        : over < extra ? Idle
                                                                       : IdleAndShort);
    if (!next) return;
    next->generation->start(take_session(next->generation->scope()));
    started_.push_back({std::move(next->generation), std::move(next->lane)});
  }
}

// Removes finished requests. This is not done as a reply ends, since the caller may yet take its
// last tokens back.
void Scheduler::retire() {
  const int64_t before = memory_releases_;
  for (auto each = started_.begin(); each != started_.end();) {
    if (each->generation->finish() == Finish::Running) {
      ++each;
      continue;
    }
    release(*each, true);
    if (each->lane) queue_.leave(*each->lane);
    std::shared_ptr<Session> session = each->generation->release();
    each = started_.erase(each);
    give_back(std::move(session));
    ++memory_releases_;
  }
  if (memory_releases_ > before && short_of_memory()) {
    // The memory that ran out may be back, if another program had it.
    const int64_t within_reach = used().bytes + static_cast<int64_t>(engine_->spare_memory() / 2);
    limit_.bytes = std::clamp(within_reach, limit_.bytes, budget_.bytes);
  }
}

// Memory.

CacheSize Scheduler::growth() const {
  CacheSize total;
  for (const Started& each : started_) {
    if (each.resident) total += each.session().growth();
  }
  return total;
}

// Whether the pool can then grow by `wanted`.
bool Scheduler::evict_until(CacheSize wanted) {
  if ((used() + wanted).fits(limit_)) return true;
  const std::scoped_lock lock(engine_->mutex());
  while (cache_.evict()) {
    if ((used() + wanted).fits(limit_)) return true;
  }
  return false;
}

// Makes sure that every resident request can finish its prompt and decode one more step.
void Scheduler::make_room() {
  while (!evict_until(growth())) {
    if (std::ranges::count_if(started_, &Started::resident) <= 1) {
      // Pages that only it holds need no copy-on-write, so then it fits.
      const std::scoped_lock lock(engine_->mutex());
      return cache_.clear();
    }
    preempt(*std::ranges::find_if(started_.rbegin(), started_.rend(), &Started::resident));
  }
}

// A request that does not fit lets later ones pass. It cannot starve: once it is the earliest, it
// preempts them.
void Scheduler::admit_waiting() {
  bool earliest = true;
  for (Started& each : started_) {
    if (each.leader && each.leader->computed() >= each.shared) each.leader = nullptr;
    if (!each.resident && !each.leader && (earliest || each.refused_at != memory_releases_)) {
      Session& session = each.session();
      session.resume(cache_, each.reusable());
      if (find_leader(each)) {
        session.evict();
      } else if (earliest || cache_.can_free(used() + growth() + session.growth() - limit_)) {
        each.resident = each.in_prompt = true;
        each.resumed = each.computed() > 0;
        if (!std::exchange(each.was_resident, true)) {
          each.generation->stats().reused_tokens = each.computed();
        }
        make_room();
      } else {
        session.evict();
        each.refused_at = memory_releases_;
      }
    }
    earliest = earliest && !each.resident;
  }
}

// Looks for the resident request that is about to compute most of what this one lacks.
bool Scheduler::find_leader(Started& request) {
  const auto wanted = std::span(request.session().tokens()).first(request.reusable());
  const int have = request.computed();
  request.shared = have + kWorthWaiting - 1;
  for (const Started& other : started_) {
    if (!other.in_prompt || other.generation->scope() != request.generation->scope()) continue;
    const auto theirs =
        std::span(other.session().tokens()).first(other.session().tokens().size() - 1);
    // Most prompts differ right after the cached part, so check there before comparing it all.
    if (std::cmp_less_equal(std::min(wanted.size(), theirs.size()), request.shared) ||
        !std::ranges::equal(wanted.subspan(have, kWorthWaiting),
                            theirs.subspan(have, kWorthWaiting))) {
      continue;
    }
    const int shared = common_prefix_length(wanted, theirs);
    if (shared <= std::max(request.shared, other.computed())) continue;
    request.leader = &other;
    request.shared = shared;
  }
  if (!request.leader) return false;
  request.leader->session().plan_checkpoint(request.shared, CheckpointReason::Branch);
  return true;
}

// Leaves the request's state to the prefix cache.
void Scheduler::release(Started& request, bool ending) {
  for (Started& each : started_) {
    if (each.leader == &request) each.leader = nullptr;
  }
  request.in_prompt = false;
  if (std::exchange(request.resident, false)) request.session().publish(cache_, ending);
  request.session().evict();
}

void Scheduler::preempt(Started& request) {
  release(request, false);
  request.refused_at = memory_releases_;
  ++preemptions_;
}

// The device had less memory than the budget. The step is tried again under a lower limit, and with
// the precautions that step() takes while memory is short. A request fails only if it ran alone,
// with those precautions, and with nothing from the prefix cache or in it.
void Scheduler::recover(const std::string& why) {
  const bool worth_retrying = !short_of_memory() || !cache_.empty();
  limit_.bytes = std::min(limit_.bytes, used().bytes) / 4 * 3;
  evict_until({});
  if (std::ranges::count_if(started_, &Started::resident) > 1) {
    // The failed pass may have spoilt their recurrent state, so all go back to checkpoints.
    for (Started& each : started_) {
      if (each.resident && each.generation->finish() == Finish::Running) preempt(each);
      each.refused_at = -1;
    }
    return;
  }
  if (worth_retrying) return;
  const auto lone = std::ranges::find_if(started_, &Started::resident);
  if (lone == started_.end()) fail(Fault::Device, why);
  if (lone->generation->finish() != Finish::Running) return;
  if (std::exchange(lone->resumed, false)) {
    lone->session().evict();  // the checkpoint that it resumed from holds pages of its own
  } else {
    lone->generation->fail_on_device(why);
  }
}

// Steps.

// The resident requests that waited longest for a step. Those still in prefill come first, in the
// order in which they get rows.
std::vector<Scheduler::Started*> Scheduler::choose_batch() {
  std::vector<Started*> batch;
  for (Started& each : started_) {
    if (each.resident) batch.push_back(&each);
  }
  if (std::ssize(batch) > options_.concurrency) {
    std::ranges::stable_sort(batch, {}, &Started::last_turn);
    batch.resize(options_.concurrency);
  }
  const auto decoding = std::ranges::stable_partition(
      batch, [](const Started* each) { return each->pending_prefill() > 0; });
  const std::span prompts(batch.begin(), decoding.begin());
  if (prompts.size() < 2) return batch;

  // The nearest to a first token goes first, be it its own or that of a request that waits for it.
  std::vector<std::pair<int, Started*>> ranked;
  for (Started* prompt : prompts) {
    int rows = prompt->pending_prefill();
    for (const Started& each : started_) {
      if (each.leader == prompt) rows = std::min(rows, each.pending_prefill() - prompt->computed());
    }
    ranked.emplace_back(rows, prompt);
  }
  const auto earliest = std::ranges::find_if(
      started_, [](const Started& each) { return each.resident && each.pending_prefill() > 0; });
  std::ranges::stable_sort(ranked, {}, [&](const auto& each) {
    return each.second == &*earliest && earliest->stalled >= kMostStalled ? -1 : each.first;
  });
  std::ranges::transform(ranked, prompts.begin(), [](const auto& each) { return each.second; });
  return batch;
}

int Scheduler::prefill_rows(std::span<Started* const> batch) const {
  const auto prompts = static_cast<int>(std::ranges::count_if(batch, &Started::pending_prefill));
  const bool decoding = prompts < std::ssize(batch);
  const int most = engine_->shape().max_rows;
  if (!options_.interactive) return most;
  // Where prompts queue up, prefill throughput matters more than inter-token latency.
  const int halving = decoding && prompts == 1 ? 2 : 1;
  if (engine_->backend().is_gpu()) {
    return (engine_->offloaded().experts > 0 ? most : kMaxRows) / halving;
  }
  const auto long_prompts = std::ranges::count_if(
      batch, [](const Started* each) { return each->pending_prefill() > kCpuChunk; });
  const int chunk = long_prompts > 1 ? 2 * kCpuChunk : kCpuChunk / halving;
  // A prompt that ends in this pass is not kept waiting for a part of a longer one.
  int whole = 0;
  for (const Started* each : batch.first(prompts)) {
    if (whole + each->pending_prefill() > chunk) break;
    whole += each->pending_prefill();
  }
  return whole > 0 ? whole : chunk;
}

// False if there was nothing to run.
bool Scheduler::step() {
  make_room();
  start_queued();
  admit_waiting();
  const std::vector<Started*> batch = choose_batch();
  running_ = static_cast<int>(batch.size());
  if (batch.empty()) return false;

  std::vector<Generation*> generations;
  std::vector<int> lacked;
  for (const Started* each : batch) {
    generations.push_back(each->generation.get());
    lacked.push_back(each->pending_prefill());
  }
  int rows = prefill_rows(batch);
  if (short_of_memory()) {
    // A larger pass would grow the back end's workspace, which never shrinks again.
    rows = std::min(rows, largest_prefill_);
    // CUDA's pool keeps what was freed until a wait, and graphs and kernels need memory outside it.
    const std::scoped_lock lock(engine_->mutex());
    engine_->runner().backend().synchronize();
  }
  run_step(generations, policy_, rows);

  int prefilled = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    Started& each = *batch[i];
    const int lacks = std::clamp(each.pending_prefill(), 0, lacked[i]);
    prefilled += lacked[i] - lacks;
    each.stalled = lacks == lacked[i] ? each.stalled + 1 : 0;
    each.last_turn = turns_++;
    if (each.lane && ++each.steps == kLongRun) {
      queue_.leave(*each.lane);
      each.lane.reset();
    }
    if (!each.in_prompt || (lacks > 0 && lacks == lacked[i])) continue;
    each.session().publish(cache_, false);
    each.in_prompt = lacks > 0;
    memory_releases_ += each.in_prompt ? 0 : 1;
  }
  prefilled_tokens_ += prefilled;
  largest_prefill_ = std::max(largest_prefill_, prefilled);
  evict_until({});  // a new checkpoint may have kept pages that a ring buffer would have reused
  return true;
}

// Saved prefixes.

std::vector<PrefixCache::Prefix> Scheduler::prefixes() {
  retire();
  return cache_.leaves();
}

void Scheduler::save_prefix(const PrefixCache::Prefix& prefix, const ByteSink& sink) {
  std::shared_ptr<Session> session = take_session(prefix.scope);
  session->adopt(prefix.tokens);
  session->resume(cache_, static_cast<int>(prefix.tokens.size()), true);
  session->save_state(sink);
  give_back(std::move(session));
}

bool Scheduler::load_prefix(const PrefixCache::Prefix& prefix, std::span<const std::byte> state) {
  const auto tokens = std::ssize(prefix.tokens);
  const CacheSize size{std::ssize(state), round_up<int64_t>(tokens, kPageSize)};
  if (tokens == 0 || tokens > context_ || !cache_.can_free(used() + size - limit_)) return false;
  evict_until(size);
  std::shared_ptr<Session> session = take_session(prefix.scope);
  session->adopt(prefix.tokens);
  session->load_state(state);
  session->publish(cache_, false);
  give_back(std::move(session));
  evict_until({});
  return true;
}

}  // namespace draftline
