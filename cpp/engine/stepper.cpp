#include "engine/stepper.h"

#include <algorithm>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

constexpr int kSharedChunk = 256;  // rows of prefill that may hold up replies in progress

// What decides a step's draft lengths.
enum class Rule {
  Fixed,
  Allotted,  // DraftLength, before anything is drafted
  Cut,       // DraftCut, from the drafts' confidence
  Override,  // LookupOdds, which has put an n-gram match in the drafter's place
};

// Whether a drafting model has more to read than one step should hold.
bool lags(const Session& session) {
  const Follower* follower = session.follower();
  return follower &&
         std::ssize(session.tokens()) - follower->sequence.resumable(follower->agreed) > kMaxRows;
}

}  // namespace

struct Stepper::Plan {
  Rule rule = Rule::Fixed;
  DraftSource source;
  Allotment rows;
  std::vector<int> usable;     // by request: how many drafts it can have
  std::vector<Match> matches;  // by request, if they were looked for

  // Any further rows that the request was allotted are filler.
  int drafts(size_t request) const { return std::min(rows.drafts[request], usable[request]); }
};

Stepper::Stepper(std::shared_ptr<Engine> engine, DraftPolicy& policy, bool padded)
    : engine_(std::move(engine)), policy_(policy), padded_(padded) {}

void Stepper::step(std::span<Generation* const> generations) {
  prefill(generations);
  std::vector<Generation*> batch;
  for (Generation* generation : generations) {
    const bool ready = generation->backlog() == 0 && !lags(generation->session());
    if (ready && generation->remaining_ > 0) batch.push_back(generation);
  }
  const auto only_prefilled = [](const Generation* each) {
    return each->options_.max_tokens == 0 && each->backlog() == 0;
  };
  for (Generation* generation : generations) {
    if (!only_prefilled(generation)) continue;
    const std::scoped_lock lock(engine_->mutex());
    generation->session().sequence().end_prompt();
  }
  if (!batch.empty()) decode(batch);
  // Last, since the caller would never hear of a reply that ended in a step that then failed.
  for (Generation* generation : generations) {
    if (only_prefilled(generation)) generation->finish_ = Finish::Length;
  }
}

void Stepper::prefill(Batch generations) {
  const auto decoding = [](const Generation* each) { return each->backlog() == 0; };
  const int chunk = std::ranges::any_of(generations, decoding) ? kSharedChunk : kMaxRows;
  std::vector<Generation*> served;
  std::vector<Run> runs;
  std::vector<ModelDrafter::Job> jobs;
  int rows = 0;
  for (Generation* generation : generations) {
    Session& session = generation->session();
    const int own = session.sequence().until_fork(std::min(generation->backlog(), chunk - rows));
    if (own == 0 && !(generation->backlog() == 0 && lags(session))) continue;
    served.push_back(generation);
    if (own > 0) runs.push_back({&session.sequence(), own});
    rows += own;
    if (Follower* follower = session.follower()) {
      const int anchor = session.sequence().computed() + own;
      jobs.push_back({follower, std::span(session.tokens()).first(anchor + 1)});
    }
  }
  if (served.empty()) return;

  const Stopwatch clock;
  const std::scoped_lock lock(engine_->mutex());
  if (!runs.empty()) engine_->prefill(std::move(runs), padded_);
  if (!jobs.empty()) engine_->model_drafter()->read_prompts(jobs, padded_);
  const double seconds = clock.seconds();
  for (Generation* generation : served) generation->stats_.prefill_seconds += seconds;
}

void Stepper::decode(Batch batch) {
  const Stopwatch clock;
  const Plan plan = this->plan(batch);
  const double planning = clock.seconds();
  std::vector<Request> requests = ask(batch, plan);
  CycleSeconds seconds{.drafting = clock.seconds() - planning};

  // The wait for another thread's pass is no cost of drafting.
  const std::scoped_lock lock(engine_->mutex());
  const Stopwatch ahead;
  const double catching_up = draft_ahead(batch, plan, requests);
  seconds.drafting += ahead.seconds() - catching_up;

  const Stopwatch cycling;
  std::vector<int> drafted(batch.size());
  std::ranges::transform(requests, drafted.begin(), &Request::draft_count);
  const bool several = batch.size() > 1;
  if (padded_ && several) pad(batch, plan, requests);
  std::vector<Verdict> verdicts =
      engine_->cycle(requests, {.longest = several ? plan.rows.longest : 0,
                                .rated = several && plan.rule == Rule::Allotted});
  seconds.drafting += verdicts.front().block_seconds;
  seconds.verifying = cycling.seconds() - verdicts.front().block_seconds;
  verdicts.resize(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) verdicts[i].keep(drafted[i]);
  learn(batch, plan, verdicts, seconds);

  // These do not depend on what was chosen, but they are the price of having a drafter.
  seconds.drafting += planning + catching_up;
  if (plan.source == DraftSource::None) seconds.drafting = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    batch[i]->settle(std::move(verdicts[i]), plan.source, seconds);
  }
  const double total = clock.seconds();
  for (Generation* generation : batch) generation->stats_.decode_seconds += total;
}

Stepper::Plan Stepper::plan(Batch batch) {
  const Session& like = batch.front()->session();
  const int count = static_cast<int>(batch.size());
  const int size = padded_ ? size_class(count) : count;
  Plan plan{.source = like.options().source};
  const bool looks_up = plan.source == DraftSource::Ngram;
  const bool crowded = like.drafts_blocks() && size * engine_->drafter()->block_size() > kMaxRows;
  for (const Generation* generation : batch) {
    const int room = std::min(like.max_drafts(), generation->remaining_ - 1);
    if (looks_up || (count == 1 && like.takes_matches())) {
      plan.matches.push_back(generation->session().match(room));
    }
    plan.usable.push_back(looks_up  ? static_cast<int>(plan.matches.back().drafts.size())
                          : crowded ? 0
                                    : std::min(like.own_drafts(), room));
  }
  const auto give_all = [&](Rule rule, int drafts) {
    plan.rule = rule;
    plan.rows = {std::vector(size, drafts), static_cast<double>(drafts), drafts};
    return std::move(plan);
  };

  if (plan.source == DraftSource::None || like.options().draft_tokens) {
    return give_all(Rule::Fixed, std::min(std::ranges::max(plan.usable), kMaxLogitRows / size - 1));
  }
  if (!looks_up && !plan.matches.empty()) {
    if (const int drafts = policy_.lookup().choose(plan.matches.front())) {
      plan.source = DraftSource::Ngram;
      plan.usable = {drafts};
      return give_all(Rule::Override, drafts);
    }
  }
  // Looking at a block before verifying it would cut a recorded cycle in two.
  if (count == 1 && plan.source == DraftSource::Model &&
      !(like.drafts_blocks() && engine_->captures_graphs())) {
    return give_all(Rule::Cut, policy_.cut().worth_drafting() ? plan.usable.front() : 0);
  }
  std::vector<Survival> prospects(count);
  for (int i = 0; i < count; ++i) {
    prospects[i] = looks_up ? policy_.lookup().survival(plan.matches[i])
                            : policy_.survival(batch[i]->acceptance_, plan.usable[i]);
  }
  plan.rule = Rule::Allotted;
  plan.rows = policy_.length(count, padded_).choose(prospects);
  return plan;
}

// A draft function is the caller's own code, so the engine must not be locked.
std::vector<Request> Stepper::ask(Batch batch, const Plan& plan) const {
  std::vector<Request> requests;
  for (size_t i = 0; i < batch.size(); ++i) {
    Request& request = requests.emplace_back(batch[i]->request());
    Session& session = batch[i]->session();
    if (plan.source == DraftSource::Ngram) {
      request.drafts = plan.matches[i].drafts;
      request.drafts.resize(plan.drafts(i));
    } else if (plan.source == DraftSource::Function) {
      request.drafts = session.look_up(session.tokens(), plan.drafts(i));
    } else if (session.drafts_blocks()) {
      request.block_drafts = plan.drafts(i);
    }
  }
  return requests;
}

// Runs the model's drafter, unless it is to be part of the cycle. Returns how much of the time went
// to text that it had missed.
double Stepper::draft_ahead(Batch batch, const Plan& plan, std::span<Request> requests) {
  if (plan.source != DraftSource::Model || plan.rows.longest == 0) return 0;
  DraftCut& cut = policy_.cut();
  const bool cuts = plan.rule == Rule::Cut;
  const auto take = [&](Request& request, Proposal proposal) {
    if (cuts) proposal.tokens.resize(cut.choose(proposal.confidence));
    request.drafts = std::move(proposal.tokens);
    request.block_drafts = 0;
  };
  ModelDrafter* drafter = engine_->model_drafter();
  if (!drafter) {
    if (cuts) take(requests.front(), engine_->draft(requests.front()));
    return 0;
  }

  std::vector<ModelDrafter::Job> jobs;
  std::vector<Request*> served;
  for (size_t i = 0; i < batch.size(); ++i) {
    if (plan.drafts(i) == 0) continue;
    Session& session = batch[i]->session();
    served.push_back(&requests[i]);
    jobs.push_back({session.follower(), session.tokens(), plan.drafts(i), requests[i].sampling,
                    requests[i].prompt_length});
  }
  const Stopwatch clock;
  drafter->catch_up(jobs, padded_);
  const double catching_up = clock.seconds();
  std::vector<Proposal> proposals = drafter->draft(
      jobs, padded_, [&](auto confidence) { return !cuts || cut.worth_another(confidence); });
  for (size_t i = 0; i < served.size(); ++i) take(*served[i], std::move(proposals[i]));
  return catching_up;
}

// Makes the requests and their rows as many as were allotted, except where a context is about to
// end.
void Stepper::pad(Batch batch, const Plan& plan, std::vector<Request>& requests) {
  const bool blocks = batch.front()->session().drafts_blocks();
  // The fillers share one sequence, and write the same values to it.
  if (requests.size() < plan.rows.drafts.size()) {
    requests.resize(plan.rows.drafts.size(), {.sequence = &engine_->filler(1, blocks)});
  }
  for (size_t i = 0; i < requests.size(); ++i) {
    const Sequence& sequence = *requests[i].sequence;
    const int own = std::min(plan.rows.drafts[i], sequence.context() - sequence.length() - 1);
    if (blocks) {
      requests[i].block_drafts = own;
    } else {
      requests[i].drafts.resize(own);
    }
  }
}

void Stepper::learn(Batch batch, const Plan& plan, std::span<const Verdict> verdicts,
                    CycleSeconds seconds) {
  if (plan.rule == Rule::Fixed) return;
  const int drafted = static_cast<int>(verdicts.front().drafts.size());
  const int accepted = verdicts.front().accepted();
  LookupOdds& lookup = policy_.lookup();
  for (size_t i = 0; i < plan.matches.size(); ++i) {
    lookup.observe(plan.matches[i], verdicts[i].tokens);
  }
  if (batch.size() == 1 && batch.front()->session().takes_matches()) {
    lookup.record(plan.matches.front(), plan.rule == Rule::Override, drafted, accepted, seconds);
  }

  if (plan.rule == Rule::Cut && drafted > 0) policy_.cut().record(accepted, seconds);
  if (plan.rule == Rule::Cut && drafted == 0) policy_.cut().record_plain(seconds.verifying);
  if (plan.rule != Rule::Allotted) return;

  DraftLength& length = policy_.length(static_cast<int>(batch.size()), padded_);
  if (drafted < plan.drafts(0)) {
    length.record_short(plan.rows, drafted, seconds);
  } else {
    length.record(plan.rows, seconds);
  }
  if (plan.source == DraftSource::Ngram) return;
  std::vector<Outcome> outcomes;
  for (size_t i = 0; i < batch.size(); ++i) {
    // A function that is asked and has nothing to say counts as wrong.
    const int own = std::max<int>(verdicts[i].drafts.size(), std::min(plan.drafts(i), 1));
    outcomes.push_back(
        {&batch[i]->acceptance_, own, verdicts[i].accepted(), verdicts[i].confidence});
  }
  policy_.record(outcomes);
}

}  // namespace draftline
