// Adaptive draft length: which proposer drafts in each step, and how many tokens for each request.
#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "speculate/acceptance.h"
#include "speculate/cost_model.h"

namespace draftline {

inline constexpr int kMaxProposers = 2;  // of a session: its own, and n-gram lookup beside it
inline constexpr int kLookup = 1;        // the index of the latter

// Rounds a number of drafts up to one of the few that the policy plans, whose graphs exist.
int draft_bucket(int drafts);

struct StepSeconds {
  double drafting = 0;
  double verifying = 0;
};

// One request of a step, as the policy sees it.
struct DraftCandidate {
  PositionRates* rates;                          // its own acceptance, which record() updates
  std::array<DraftOffer, kMaxProposers> offers;  // by proposer
  // For record():
  int drafted = 0;                    // how many drafts were verified
  std::span<const int32_t> tokens;    // the accepted ones, then the target's own token
  std::span<const float> confidence;  // of the verified ones, if the plan truncates
};

struct DraftPlan {
  int proposer = 0;
  std::vector<int> drafts;     // the draft rows of each request, and then of each padding request
  double mean = 0;             // over those
  int longest = 0;             // or more
  bool truncates = false;      // whether to draft first, and then ask truncate() how many to verify
  double rate = 0;             // expected tokens per second
  double correction = 1;       // of `rate`, by how such forecasts have turned out
  std::vector<bool> looks_up;  // by request: whether lookup stands in for `proposer`; may be short

  int proposer_of(size_t request) const {
    return request < looks_up.size() && looks_up[request] ? kLookup : proposer;
  }
};

// Chooses each step's proposers and draft lengths by one rule: the most expected tokens per
// measured second. It sees only counts and seconds, so tests run it on a simulated clock.
class DraftPolicy {
 public:
  // With `padded`, a batch is padded to its bucket, and its graph must follow from the mean length
  // alone: all requests get a draft or none does, and none gets over about twice the mean.
  explicit DraftPolicy(bool padded = false) : padded_(padded) {}

  bool padded() const { return padded_; }
  // How many requests a step of `count` has once it is padded.
  int batch_size(size_t count) const;

  // Gives every request the longest offer of the first proposer, as far as the rows allow. Forced
  // tokens and a trusted match take its place.
  DraftPlan fixed_plan(std::span<const DraftCandidate> requests) const;
  DraftPlan plan(std::span<const DraftCandidate> requests);

  // Under a plan that truncates, a draft is worth making, or verifying, if it is expected to yield
  // more tokens than its time would at the plan's rate. truncate() keeps at least one.
  bool worth_another(const DraftPlan& plan, std::span<const float> confidence, double pass_seconds);
  int truncate(const DraftPlan& plan, std::span<const float> confidence);

  void record(const DraftPlan& plan, std::span<const DraftCandidate> requests, StepSeconds seconds);

 private:
  // Seconds per request. A draft row is nearly free beside one request and dear once the batch
  // fills the device, so each batch-size bucket has its own.
  struct Costs {
    CostModel verifying;
    std::array<CostModel, kMaxProposers> drafting;
  };

  Costs& costs(size_t count);
  bool pays_for_drafting(const DraftPlan& plan, size_t request) const;
  DraftPlan best_length(std::span<const DraftCandidate> requests, int proposer);
  DecayedRate& forecasts(const DraftCandidate& request);

  bool padded_;
  bool drafting_ = false;  // whether the latest step had drafts
  AcceptanceModel acceptance_;
  std::map<int, Costs> costs_;  // by bucket
  // The tokens that the first proposer yielded for a lone request, over those forecast, by the
  // length of the n-gram match at hand. Drafters too do better where the text repeats itself.
  std::array<DecayedRate, AcceptanceModel::kMatchBins> forecasts_;
};

}  // namespace draftline
