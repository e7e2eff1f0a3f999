// One step for a batch of requests: chunked prefill, then plan, propose, verify and commit.
// docs/architecture.md follows a step from end to end.
#include "engine/decode_loop.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

using Batch = std::span<Generation* const>;

bool ready_to_decode(const Generation* generation) {
  const Session& session = generation->session();
  const auto behind = [&](const Session::Drafter& drafter) {
    return drafter.state->needs_prefill(session.sequence().length());
  };
  return generation->pending_prefill() == 0 && std::ranges::none_of(session.drafters(), behind);
}

// The prompt rows that are scored in one step, for their logprobs.
struct ScoredRows {
  std::vector<Generation*> generations;
  std::vector<Chunk> chunks;
  std::vector<int> logprob_counts;
  int room = kMaxLogitRows;

  void add(Generation* generation, Chunk chunk) {
    generations.push_back(generation);
    chunks.push_back(chunk);
    logprob_counts.push_back(generation->prompt_logprob_count());
    room -= chunk.rows;
  }

  void run(Runner& runner, bool padded) const {
    if (chunks.empty()) return;
    const std::span<const Logprobs> fetched = runner.score(chunks, logprob_counts, padded);
    const std::vector rows(fetched.begin(), fetched.end());  // a failed request uses the device
    size_t first = 0;
    for (size_t i = 0; i < chunks.size(); first += chunks[i++].rows) {
      generations[i]->add_prompt_logprobs(std::span(rows).subspan(first, chunks[i].rows));
    }
  }
};

void prefill(Engine& engine, Batch generations, bool padded, int rows_left) {
  std::vector<Generation*> served;
  std::vector<Chunk> chunks;
  ScoredRows scored;
  for (Generation* generation : generations) {
    if (ready_to_decode(generation)) continue;
    Sequence& sequence = generation->session().sequence();
    int wanted = std::min(generation->pending_prefill(), rows_left);
    // The rows before the first scored one need no logits, and get a chunk of their own.
    const int unscored = generation->reusable() - sequence.computed();
    const bool scores = generation->scoring() && unscored == 0;
    if (generation->scoring()) wanted = std::min(wanted, scores ? scored.room : unscored);
    const int rows = sequence.chunk_rows(wanted);
    if (rows > 0 && scores) scored.add(generation, {&sequence, rows});
    if (rows > 0 && !scores) chunks.push_back({&sequence, rows});
    if (rows > 0 || generation->pending_prefill() == 0) served.push_back(generation);
    rows_left -= rows;
  }
  if (served.empty()) return;

  const Stopwatch clock;
  const std::scoped_lock lock(engine.mutex());
  if (!chunks.empty()) engine.runner().prefill(std::move(chunks), padded);
  scored.run(engine.runner(), padded);
  const auto drafters = served.front()->session().drafters();
  for (size_t p = 0; p < drafters.size(); ++p) {
    std::vector<DraftJob> jobs;
    for (const Generation* generation : served) {
      const Session& session = generation->session();
      const auto text = std::span(session.tokens()).first(session.sequence().computed() + 1);
      jobs.push_back({session.drafters()[p].state.get(), text});
    }
    drafters[p].proposer->observe(jobs, RowKind::Prompt, padded);
  }
  const double seconds = clock.seconds();
  for (Generation* generation : served) generation->stats().prefill_seconds += seconds;
}

// Releases a lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(std::mutex& mutex) : mutex_(mutex) { mutex_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { mutex_.lock(); }

 private:
  std::mutex& mutex_;
};

// One speculative step of a batch, phase by phase.
class SpeculativeStep {
 public:
  SpeculativeStep(Batch batch, DraftPolicy& policy)
      : batch_(batch), policy_(policy), first_(batch.front()->session()) {}

  void run() {
    const Stopwatch clock;
    plan();
    const double planning = clock.seconds();
    for (int p = 0; p < kMaxProposers; ++p) {
      if (!jobs_[p].empty()) proposer(p).propose_on_host(jobs_[p]);
    }
    seconds_.drafting = clock.seconds() - planning;

    // The wait for another thread's pass is no cost of drafting.
    const std::scoped_lock lock(first_.engine()->mutex());
    const double catching_up = jobs_[plan_.proposer].empty() ? 0 : propose_on_device();
    std::vector<VerifyResult> results = verify();
    if (first_.adaptive()) policy_.record(plan_, candidates_, seconds_);

    // These times do not depend on what the policy chose, but they are the price of a drafter.
    seconds_.drafting = first_.drafters().empty() ? 0 : seconds_.drafting + planning + catching_up;
    for (size_t i = 0; i < batch_.size(); ++i) {
      batch_[i]->commit(std::move(results[i]), source(i), seconds_);
    }
    const double total = clock.seconds();
    for (Generation* generation : batch_) generation->stats().decode_seconds += total;
  }

 private:
  Proposer& proposer(int index) const { return *first_.drafters()[index].proposer; }
  const DraftOffer& chosen_offer(size_t i) const {
    return candidates_[i].offers[plan_.proposer_of(i)];
  }

  DraftSource source(size_t i) const {
    if (candidates_[i].drafted == 0) return DraftSource::None;
    return chosen_offer(i).forced > 0 ? DraftSource::Forced
                                      : proposer(plan_.proposer_of(i)).source();
  }

  // Collects the offers, has the policy choose, and makes a job for each request that gets drafts.
  void plan() {
    for (Generation* generation : batch_) {
      const auto drafters = generation->session().drafters();
      DraftCandidate candidate{&generation->acceptance()};
      DraftQuery query = generation->draft_query();
      query.batch_size = policy_.batch_size(batch_.size());
      const int room = query.limit;
      for (size_t p = 0; p < drafters.size(); ++p) {
        query.limit = std::min(drafters[p].limit, room);
        candidate.offers[p] = drafters[p].proposer->offer(*drafters[p].state, query);
      }
      candidates_.push_back(candidate);
      requests_.push_back(generation->request());
    }
    plan_ = first_.adaptive() ? policy_.plan(candidates_) : policy_.fixed_plan(candidates_);
    for (size_t i = 0; i < batch_.size(); ++i) {
      // Any further rows that the plan gives the request are padding.
      const int count = std::min(plan_.drafts[i], chosen_offer(i).drafts);
      if (count == 0) continue;
      const Session& session = batch_[i]->session();
      const int p = plan_.proposer_of(i);
      jobs_[p].push_back(
          {session.drafters()[p].state.get(), session.tokens(), &requests_[i], count});
    }
  }

  // Returns the seconds that the proposer spent on text that it had missed.
  double propose_on_device() {
    const Stopwatch clock;
    std::vector<DraftJob>& jobs = jobs_[plan_.proposer];
    proposer(plan_.proposer).observe(jobs, RowKind::CatchUp, policy_.padded());
    const double catching_up = clock.seconds();
    ProposeOptions options{.padded = policy_.padded()};
    if (plan_.truncates) {
      options.worth_another = [this](std::span<const float> confidence, double pass_seconds) {
        return policy_.worth_another(plan_, confidence, pass_seconds);
      };
    }
    proposer(plan_.proposer).propose_on_device(jobs, options);
    if (plan_.truncates) {
      const std::span<const float> confidence = jobs.front().confidence;
      const int kept = policy_.truncate(plan_, confidence);
      requests_.front().drafts.resize(kept);
      candidates_.front().confidence = confidence.first(kept);
    }
    seconds_.drafting += clock.seconds() - catching_up;
    return catching_up;
  }

  std::vector<VerifyResult> verify() {
    const Stopwatch clock;
    Runner& runner = first_.engine()->runner();
    for (size_t i = 0; i < batch_.size(); ++i) {
      Request& request = requests_[i];
      candidates_[i].drafted = request.draft_count();
      if (auto* constraint = batch_[i]->constraint())
        request.masks = constraint->reserve_masks(request.rows());
    }
    pad(runner);
    std::vector<VerifyResult> results = runner.verify(requests_, solo() ? 0 : plan_.longest,
                                                      [this](auto drafts) { fill_masks(drafts); });
    seconds_.drafting += results.front().draft_seconds;
    seconds_.verifying = clock.seconds() - results.front().draft_seconds - lock_wait_;
    for (size_t i = 0; i < batch_.size(); ++i) {
      results[i].truncate(candidates_[i].drafted);
      candidates_[i].tokens = results[i].tokens;
    }
    return results;
  }

  void pad(Runner& runner) {
    if (!solo()) {
      if (policy_.padded()) runner.pad(requests_, plan_.drafts);
      return;
    }
    // Forced tokens and the ends of texts come in every length, and each would be a new graph.
    const int drafts = candidates_.front().drafted;
    if (drafts > 0 && chosen_offer(0).looked_up() && runner.backend().captures_graphs()) {
      runner.pad(requests_, std::array{std::min(draft_bucket(drafts), first_.max_drafts())});
    }
  }

  // A constraint may wait for the GIL, which a thread that wants the engine's lock may hold.
  void fill_masks(std::span<const std::vector<int32_t>> drafts) {
    const Stopwatch clock;
    double filling = 0;
    {
      const Unlocked unlocked(first_.engine()->mutex());
      for (size_t i = 0; i < batch_.size(); ++i) {
        if (auto* constraint = batch_[i]->constraint()) constraint->fill_masks(drafts[i]);
      }
      filling = clock.seconds();
    }
    lock_wait_ = clock.seconds() - filling;
  }

  bool solo() const { return batch_.size() == 1; }

  Batch batch_;
  DraftPolicy& policy_;
  const Session& first_;  // stands for all, since they have the same options
  std::vector<DraftCandidate> candidates_;
  std::vector<Request> requests_;
  DraftPlan plan_;
  std::array<std::vector<DraftJob>, kMaxProposers> jobs_;  // by proposer
  double lock_wait_ = 0;                                   // seconds, after the masks were filled
  StepSeconds seconds_;
};

}  // namespace

void run_step(Batch generations, DraftPolicy& policy, int prefill_rows) {
  Engine& engine = *generations.front()->session().engine();
  for (Generation* generation : generations) generation->prepare();
  prefill(engine, generations, policy.padded(), prefill_rows);
  std::vector<Generation*> batch, prefill_only;
  for (Generation* generation : generations) {
    if (generation->finish() != Finish::Running) continue;
    if (generation->remaining() > 0) {
      if (ready_to_decode(generation)) batch.push_back(generation);
    } else if (generation->pending_prefill() == 0) {
      const std::scoped_lock lock(engine.mutex());
      generation->session().sequence().end_prompt();
      prefill_only.push_back(generation);
    }
  }
  if (!batch.empty()) SpeculativeStep(batch, policy).run();
  // Last, since the caller would never hear of a reply that ended in a step that then failed.
  for (Generation* generation : prefill_only) generation->end_after_prefill();
}

void run_alone(Generation& generation, double seconds) {
  const Stopwatch clock;
  while (generation.finish() == Finish::Running) {
    Session& session = generation.session();
    run_step(std::array{&generation}, session.policy(), session.engine()->shape().max_rows);
    if (clock.seconds() >= seconds) break;
  }
}

}  // namespace draftline
