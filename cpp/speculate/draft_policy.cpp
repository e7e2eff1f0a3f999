#include "speculate/draft_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "runner/runner.h"

namespace draftline {
namespace {

// The mean draft lengths in use. Each has to be timed, and on a GPU captured, so there are few.
constexpr double kLengths[] = {0.25, 0.5, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, kMaxDrafts};
constexpr double kFirstSoloLength = 7;
constexpr double kStopMargin = 0.03;
constexpr int kTrustedMatch = 4;    // the shortest that a fixed plan prefers to its proposer
constexpr int kForecastMatch = 16;  // drafters do no better beside longer ones

constexpr double kForecastWeight = 8;  // of the prior that forecasts are right, in tokens
constexpr double kForecastDecay = 0.99;
constexpr double kExplorationBonus = 1;  // over the square root of the tokens forecast

// A draft that could be given a row.
struct RankedDraft {
  double priority;
  double chance;
  int request;
  int position;
};

// Orders all requests' drafts by their claim to a row. Drafting has a fixed cost per request, of
// `overheads` rows, so a priority is capped at the best mean gain of a prefix with that included.
std::vector<RankedDraft> rank_drafts(std::span<const Survival> requests,
                                     std::span<const double> overheads, bool first_drafts_first) {
  std::vector<RankedDraft> ranked;
  for (int request = 0; request < std::ssize(requests); ++request) {
    const Survival& survival = requests[request];
    double sum = 0, cap = 0;
    for (int j = 0; j < std::ssize(survival); ++j) {
      sum += survival[j];
      cap = std::max(cap, sum / (j + 1 + overheads[request]));
    }
    for (int j = 0; j < std::ssize(survival); ++j) {
      const double priority = first_drafts_first && j == 0 ? 2 : std::min(survival[j], cap);
      ranked.push_back({priority, survival[j], request, j});
    }
  }
  std::ranges::stable_sort(ranked, std::greater(), &RankedDraft::priority);
  return ranked;
}

int longest_offer(std::span<const DraftCandidate> requests, int proposer) {
  int longest = 0;
  for (const auto& request : requests) longest = std::max(longest, request.offers[proposer].drafts);
  return longest;
}

// The most drafts worth trying from a match: 15, or for a match of over 8 tokens, 31 or 63.
int match_reach(const DraftOffer& offer) {
  const auto length = static_cast<unsigned>(std::max(offer.match_length, 8));
  return offer.forced + 2 * static_cast<int>(std::bit_ceil(length)) - 1;
}

double expected_drafts(const Survival& survival, size_t most) {
  const std::span first = std::span(survival).first(std::min(survival.size(), most));
  return std::accumulate(first.begin(), first.end(), 0.0);
}

}  // namespace

int draft_bucket(int drafts) {
  return static_cast<int>(*std::ranges::lower_bound(kLengths, drafts));
}

int DraftPolicy::batch_size(size_t count) const {
  return padded_ ? batch_bucket(static_cast<int>(count)) : static_cast<int>(count);
}

DraftPolicy::Costs& DraftPolicy::costs(size_t count) {
  return costs_[batch_bucket(static_cast<int>(count))];
}

DecayedRate& DraftPolicy::forecasts(const DraftCandidate& request) {
  const int match_length = std::min(request.offers[kLookup].match_length, kForecastMatch);
  return forecasts_[AcceptanceModel::match_bin(match_length)];
}

DraftPlan DraftPolicy::fixed_plan(std::span<const DraftCandidate> requests) const {
  const int size = batch_size(requests.size());
  const int drafts = std::min(longest_offer(requests, 0), kMaxLogitRows / size - 1);
  DraftPlan plan{.drafts = std::vector(size, drafts), .longest = drafts};
  for (const DraftCandidate& request : requests) {
    const DraftOffer& offer = request.offers[kLookup];
    plan.looks_up.push_back(offer.forced > 0 ||
                            (offer.match_length >= kTrustedMatch && offer.drafts > 0));
  }
  return plan;
}

// In a padded batch the proposer runs for every request, even where lookup replaces its drafts.
bool DraftPolicy::pays_for_drafting(const DraftPlan& plan, size_t request) const {
  return padded_ || plan.proposer_of(request) == plan.proposer;
}

// The best plan with drafts from one proposer. Its rate is 0 if there is none. In a batch, lookup
// stands in for the first proposer wherever it promises more.
DraftPlan DraftPolicy::best_length(std::span<const DraftCandidate> requests, int proposer) {
  int most = longest_offer(requests, proposer);
  if (most == 0) return {};
  const int size = batch_size(requests.size());
  const int bucket = batch_bucket(size);
  const CostModel& verifying = costs(size).verifying;
  const CostModel& drafting = costs(size).drafting[proposer];

  std::vector<Survival> survival(size);
  std::vector<bool> looks_up(requests.size());
  std::vector overheads(size, padded_ ? 0 : 2 * drafting.seconds(1, 0) / verifying.seconds(1));
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto survival_of = [&](int source) {
      DraftOffer offer = requests[i].offers[source];
      if (offer.looked_up()) offer.drafts = std::min(offer.drafts, match_reach(offer));
      return acceptance_.survival(offer, *requests[i].rates);
    };
    survival[i] = survival_of(proposer);
    if (size == 1 || proposer == kLookup) continue;
    Survival match = survival_of(kLookup);
    looks_up[i] = expected_drafts(match, most) > expected_drafts(survival[i], most);
    if (looks_up[i]) survival[i] = std::move(match), overheads[i] = 0;
  }
  if (std::ranges::count(looks_up, false) == 0) return {};
  const auto longest =
      static_cast<int>(std::ranges::max_element(survival, {}, [](const Survival& each) {
                         return each.size();
                       })->size());
  // A padded batch's drafter makes every request's drafts, so it bounds those of lookup too.
  most = padded_ ? std::min(most, longest) : longest;
  for (Survival& each : survival) each.resize(padded_ ? most : each.size());
  const std::vector<RankedDraft> ranked = rank_drafts(survival, overheads, padded_);

  // A long draft on a large batch can waste many steps' time. So no length is over about twice the
  // longest whose time is known, and a batch begins without drafts. A lone request with a long
  // match need not work its way up.
  const bool long_match = requests.front().offers[proposer].match_length > kFirstSoloLength;
  const double first_reach = size > 1 ? 0 : long_match ? most : kFirstSoloLength;
  const double reach = std::max(2 * verifying.longest_known() + 1, first_reach);
  const double limit = std::min(most, kMaxLogitRows / bucket - 1);
  DraftPlan best;
  for (const double length : kLengths) {
    const double mean = std::min(length, limit);
    if (mean > reach) break;
    if (mean * (padded_ ? 1 : bucket) < 1) continue;
    const bool bounded = padded_ && size > 1;
    DraftPlan trial{proposer, std::vector<int>(size), mean};
    trial.looks_up = looks_up;
    trial.longest = bounded ? std::min(most, 2 * static_cast<int>(mean) + 1) : most;
    auto rows = std::lround(mean * size);
    auto tokens = static_cast<double>(requests.size());
    int drafted_for = 0;
    for (auto draft = ranked.begin(); rows > 0 && draft != ranked.end(); ++draft) {
      if (draft->position >= trial.longest) continue;
      --rows;
      tokens += draft->chance;
      const bool first = trial.drafts[draft->request]++ == 0;
      drafted_for += first && pays_for_drafting(trial, draft->request) ? 1 : 0;
    }
    if (rows > 0) break;
    if (!bounded) trial.longest = std::ranges::max(trial.drafts);
    trial.rate =
        tokens / (size * verifying.seconds(mean) + drafted_for * drafting.seconds(mean, 0));
    if (trial.rate > best.rate) best = std::move(trial);
    if (mean == limit) break;
  }
  return best;
}

DraftPlan DraftPolicy::plan(std::span<const DraftCandidate> requests) {
  const int size = batch_size(requests.size());
  const CostModel& verifying = costs(size).verifying;
  // Of many lengths one will seem to win by chance, so drafting must beat plain decoding clearly.
  // But a lone request's rates are noisy and a pause teaches nothing, so it is slow to stop.
  const double margin = size == 1 && drafting_ ? -kStopMargin : verifying.noise() / 2;
  double to_beat =
      (1 + margin) * static_cast<double>(requests.size()) / (size * verifying.seconds(0));
  DraftPlan best{.drafts = std::vector<int>(size)};
  for (int proposer = 0; proposer < kMaxProposers; ++proposer) {
    DraftPlan trial = best_length(requests, proposer);
    const DraftOffer& offer = requests.front().offers[proposer];
    double bonus = 0;
    if (size == 1 && proposer == 0 && !offer.looked_up()) {
      // Lookup is judged without being used, and a drafter is not. So the drafter keeps its place
      // while little is known of it beside such matches.
      const DecayedRate& past = forecasts(requests.front());
      trial.correction = past.estimate(1, kForecastWeight);
      bonus = kExplorationBonus / std::sqrt(past.trials + 0.01);
    }
    // A forecast is for a fixed length, so it misses what truncation gains. A correction below 1 is
    // mostly bad luck, which the acceptance rates show already and which must not cause a pause.
    if (trial.rate * std::max(trial.correction, 1.0) <= to_beat) continue;
    to_beat = std::max(to_beat, trial.rate * (trial.correction + bonus));
    best = std::move(trial);
    best.truncates = size == 1 && offer.has_confidence;
    if (best.truncates) best.drafts = {offer.drafts};
  }
  return best;
}

bool DraftPolicy::worth_another(const DraftPlan& plan, std::span<const float> confidence,
                                double pass_seconds) {
  const CostModel& verifying = costs(1).verifying;
  const auto drafts = static_cast<double>(confidence.size());
  const double row = std::max(verifying.seconds(drafts + 1) - verifying.seconds(drafts), 0.0);
  const double chance =
      acceptance_.survival(confidence).back() * acceptance_.mean_confident_chance();
  return chance > plan.rate * plan.correction * (pass_seconds + row);
}

int DraftPolicy::truncate(const DraftPlan& plan, std::span<const float> confidence) {
  const CostModel& verifying = costs(1).verifying;
  int best = 0, drafts = 0;
  double best_gain = -HUGE_VAL, tokens = 0;
  for (const double chance : acceptance_.survival(confidence)) {
    tokens += chance;
    const double gain = tokens - plan.rate * plan.correction * verifying.seconds(++drafts);
    if (gain > best_gain) best = drafts, best_gain = gain;
  }
  return best;
}

void DraftPolicy::record(const DraftPlan& plan, std::span<const DraftCandidate> requests,
                         StepSeconds seconds) {
  const DraftCandidate& first = requests.front();
  const auto size = std::ssize(plan.drafts);
  int drafted_for = 0;
  for (int i = 0; i < size; ++i)
    drafted_for += plan.drafts[i] > 0 && pays_for_drafting(plan, i) ? 1 : 0;
  CostModel& verifying = costs(size).verifying;
  CostModel& drafting = costs(size).drafting[plan.proposer];
  // A lone request may verify fewer drafts than were planned.
  const double verified = size == 1 ? first.drafted : plan.mean;
  const double drafted = plan.truncates ? std::max(verified, 1.0) : plan.mean;
  const bool calibrated = verifying.longest_known() >= 0;
  verifying.record(verified, seconds.verifying / static_cast<double>(size));
  if (drafted_for > 0)
    drafting.record(drafted, seconds.drafting / static_cast<double>(drafted_for));

  drafting_ = drafted_for > 0;
  if (size == 1) forecasts(first).decay(kForecastDecay);
  if (size == 1 && plan.proposer == 0 && drafted_for > 0 && calibrated) {
    // The cost models, unlike the clock, are not misled by a step that captured a graph.
    const double forecast =
        plan.rate * (verifying.seconds(verified) + drafting.seconds(drafted, 0));
    forecasts(first).add(static_cast<double>(first.tokens.size()) / forecast, forecast);
  }

  // A batch has no exploration bonus, so only this decay brings back a drafter that lookup
  // displaced.
  if (plan.proposer == 0 || size > 1) acceptance_.decay();
  for (size_t i = 0; i < requests.size(); ++i) {
    const DraftCandidate& request = requests[i];
    for (const DraftOffer& offer : request.offers) acceptance_.record(offer, request.tokens);
    const DraftOffer& offer = request.offers[plan.proposer_of(i)];
    if (offer.looked_up()) continue;
    // A proposer that is asked and gives nothing counts as wrong.
    const int tried = std::max(request.drafted, std::min({plan.drafts[i], offer.drafts, 1}));
    const int accepted = static_cast<int>(request.tokens.size()) - 1;
    acceptance_.record(*request.rates, tried, accepted, static_cast<int>(requests.size()));
    if (plan.truncates) acceptance_.record(request.confidence, accepted);
  }
}

}  // namespace draftline
