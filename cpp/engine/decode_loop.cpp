#include "engine/decode_loop.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

using Batch = std::span<Generation* const>;

constexpr int kSharedChunk = 256;  // the most rows of prefill that may hold up running replies

// The prompt tokens that the target has yet to compute. The anchor is not among them.
int pending_prefill(const Generation* generation) {
  return generation->session().sequence().pending() - 1;
}

bool ready_to_decode(const Generation* generation) {
  const Session& session = generation->session();
  const auto behind = [&](const Session::Drafter& drafter) {
    return drafter.state->needs_prefill(session.sequence().length());
  };
  return pending_prefill(generation) == 0 && std::ranges::none_of(session.drafters(), behind);
}

void prefill(Engine& engine, Batch generations, bool padded) {
  const bool decoding = !std::ranges::all_of(generations, pending_prefill);
  int rows_left = decoding ? kSharedChunk : kMaxRows;
  std::vector<Generation*> served;
  std::vector<Chunk> chunks;
  for (Generation* generation : generations) {
    if (ready_to_decode(generation)) continue;
    Sequence& sequence = generation->session().sequence();
    const int rows = sequence.chunk_rows(std::min(pending_prefill(generation), rows_left));
    if (rows > 0) chunks.push_back({&sequence, rows});
    if (rows > 0 || pending_prefill(generation) == 0) served.push_back(generation);
    rows_left -= rows;
  }
  if (served.empty()) return;

  const Stopwatch clock;
  const std::scoped_lock lock(engine.mutex());
  if (!chunks.empty()) engine.runner().prefill(std::move(chunks), padded);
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

// One speculative step of a batch, phase by phase.
class SpeculativeStep {
 public:
  SpeculativeStep(Batch batch, DraftPolicy& policy)
      : batch_(batch), policy_(policy), first_(batch.front()->session()) {}

  void run() {
    const Stopwatch clock;
    plan();
    const double planning = clock.seconds();
    if (!jobs_.empty()) proposer().propose_on_host(jobs_);
    seconds_.drafting = clock.seconds() - planning;

    // The wait for another thread's pass is no cost of drafting.
    const std::scoped_lock lock(first_.engine()->mutex());
    const double catching_up = jobs_.empty() ? 0 : propose_on_device();
    std::vector<VerifyResult> results = verify();
    if (first_.adaptive()) policy_.record(plan_, candidates_, seconds_);

    // These times do not depend on what the policy chose, but they are the price of a drafter.
    seconds_.drafting = first_.drafters().empty() ? 0 : seconds_.drafting + planning + catching_up;
    const DraftSource source = jobs_.empty() ? DraftSource::None : proposer().source();
    for (size_t i = 0; i < batch_.size(); ++i) {
      batch_[i]->commit(std::move(results[i]), source, seconds_);
    }
    const double total = clock.seconds();
    for (Generation* generation : batch_) generation->stats().decode_seconds += total;
  }

 private:
  Proposer& proposer() const { return *first_.drafters()[plan_.proposer].proposer; }

  // Collects the offers, has the policy choose, and makes a job for each request that gets drafts.
  void plan() {
    // A step has one proposer. Only for a lone request is there a choice between them.
    const size_t proposers = std::min<size_t>(first_.drafters().size(), solo() ? kMaxProposers : 1);
    const int size = policy_.batch_size(batch_.size());
    for (Generation* generation : batch_) {
      const Session& session = generation->session();
      DraftCandidate candidate{&generation->acceptance()};
      for (size_t p = 0; p < proposers; ++p) {
        const auto& [proposer, limit, state] = session.drafters()[p];
        const int room = std::min(limit, generation->remaining() - 1);
        candidate.offers[p] = proposer->offer(*state, session.tokens(), room, size);
      }
      candidates_.push_back(candidate);
      requests_.push_back(generation->request());
    }
    plan_ = first_.adaptive() ? policy_.plan(candidates_) : policy_.fixed_plan(candidates_);
    for (size_t i = 0; i < batch_.size(); ++i) {
      // Any further rows that the plan gives the request are padding.
      const int count = std::min(plan_.drafts[i], candidates_[i].offers[plan_.proposer].drafts);
      if (count == 0) continue;
      const Session& session = batch_[i]->session();
      ProposerState* state = session.drafters()[plan_.proposer].state.get();
      jobs_.push_back({state, session.tokens(), &requests_[i], count});
    }
  }

  // Returns the seconds that the proposer spent on text that it had missed.
  double propose_on_device() {
    const Stopwatch clock;
    proposer().observe(jobs_, RowKind::CatchUp, policy_.padded());
    const double catching_up = clock.seconds();
    ProposeOptions options{.padded = policy_.padded()};
    if (plan_.truncates) {
      options.worth_another = [this](std::span<const float> confidence, double pass_seconds) {
        return policy_.worth_another(plan_, confidence, pass_seconds);
      };
    }
    proposer().propose_on_device(jobs_, options);
    if (plan_.truncates) {
      const std::span<const float> confidence = jobs_.front().confidence;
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
    for (size_t i = 0; i < batch_.size(); ++i) candidates_[i].drafted = requests_[i].draft_count();
    if (policy_.padded() && !solo()) runner.pad(requests_, plan_.drafts);
    std::vector<VerifyResult> results = runner.verify(requests_, solo() ? 0 : plan_.longest);
    seconds_.drafting += results.front().draft_seconds;
    seconds_.verifying = clock.seconds() - results.front().draft_seconds;
    for (size_t i = 0; i < batch_.size(); ++i) {
      results[i].truncate(candidates_[i].drafted);
      candidates_[i].tokens = results[i].tokens;
    }
    return results;
  }

  bool solo() const { return batch_.size() == 1; }

  Batch batch_;
  DraftPolicy& policy_;
  const Session& first_;  // stands for all, since they have the same options
  std::vector<DraftCandidate> candidates_;
  std::vector<Request> requests_;
  DraftPlan plan_;
  std::vector<DraftJob> jobs_;
  StepSeconds seconds_;
};

}  // namespace

void run_step(Batch generations, DraftPolicy& policy) {
  Engine& engine = *generations.front()->session().engine();
  prefill(engine, generations, policy.padded());
  std::vector<Generation*> batch, prefill_only;
  for (Generation* generation : generations) {
    if (generation->remaining() > 0) {
      if (ready_to_decode(generation)) batch.push_back(generation);
    } else if (pending_prefill(generation) == 0) {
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
    run_step(std::array{&generation}, generation.session().policy());
    if (clock.seconds() >= seconds) break;
  }
}

}  // namespace draftline
