// Estimates how likely draft tokens are to be accepted, from those that were verified before.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "model/draft_model.h"

namespace draftline {

// What a proposer could draft for one request, as far as that is known before drafting.
struct DraftOffer {
  int drafts = 0;                    // the most
  bool has_confidence = false;       // whether it can rate its drafts before they are verified
  int match_length = 0;              // of the suffix that n-gram lookup matched; else 0
  std::span<const int32_t> matched;  // the drafts that follow from that match
  int forced = 0;                    // the drafts before those, which a grammar makes certain

  bool looked_up() const { return match_length > 0 || forced > 0; }
};

// For each draft, the chance that it and all before it are accepted. The sum is the number of
// drafts that are expected to be accepted.
using Survival = std::vector<double>;

// A success rate in which old trials count for less.
struct DecayedRate {
  double trials = 0;
  double successes = 0;

  // As if `weight` more trials had succeeded at the rate `prior`.
  double estimate(double prior, double weight) const {
    return (successes + weight * prior) / (trials + weight);
  }
  void add(double outcome, double weight = 1) { trials += weight, successes += weight * outcome; }
  void decay(double factor) { trials *= factor, successes *= factor; }
};

// The acceptance rate of each draft position, given that all before it were accepted.
using PositionRates = std::array<DecayedRate, kMaxDrafts>;

// A draft's chance is looked up by the best feature at hand: its confidence once it is drafted, the
// length of the n-gram match that it continues, or else its position in the draft.
class AcceptanceModel {
 public:
  static constexpr int kMatchBins = 14;
  static int match_bin(int match_length);

  // Before drafting. A request with the rates `own` is like the others until it shows otherwise.
  Survival survival(const DraftOffer& offer, const PositionRates& own) const;
  // After drafting.
  Survival survival(std::span<const float> confidence) const;
  // The chance of a draft whose confidence is not known yet.
  double mean_confident_chance() const;

  // Ages the rates by one step. Rates return to their prior, so a paused drafter is tried again.
  void decay();
  // One request's drafts, in a step of `batch_size` requests.
  void record(PositionRates& own, int drafted, int accepted, int batch_size);
  void record(std::span<const float> confidence, int accepted);
  // A match can be compared with the tokens that came even if it was not verified.
  void record(const DraftOffer& offer, std::span<const int32_t> tokens);

 private:
  static constexpr int kConfidenceBins = 10;
  static int confidence_bin(float confidence);

  PositionRates by_position_;
  std::array<DecayedRate, kMatchBins> by_match_;
  std::array<DecayedRate, kConfidenceBins> by_confidence_;
};

}  // namespace draftline
