#include "speculate/acceptance.h"

#include <algorithm>
#include <bit>

#include "speculate/ngram.h"

namespace draftline {
namespace {

// The priors, and their weights in trials. A first draft's prior is optimistic, so that any drafter
// that could pay is tried.
constexpr double kPriorChance = 0.95;
constexpr double kPriorWeight = 1;
constexpr double kEvenOddsMatch = 2.5;  // the match length that is taken to hold half the time
constexpr double kPositionWeight = 2;
constexpr double kBinWeight = 4;
constexpr double kOthersWeight = 6;  // of all requests' rate, as the prior of one request's

// Decaying faster retries a paused drafter sooner, but spends more on a hopeless one.
constexpr double kPositionDecay = 0.994;
constexpr double kOwnDecay = 0.985;
constexpr double kMatchDecay = 0.99;
constexpr double kConfidenceDecay = 0.999;

}  // namespace

// Two bins for each doubling.
int AcceptanceModel::match_bin(int match_length) {
  static_assert(std::bit_width(unsigned{kLongestMatch * kLongestMatch}) == kMatchBins - 1);
  const auto capped = static_cast<unsigned>(std::min(match_length, kLongestMatch));
  return static_cast<int>(std::bit_width(capped * capped));
}

int AcceptanceModel::confidence_bin(float confidence) {
  const float last = kConfidenceBins - 1;
  return confidence > 0 ? static_cast<int>(std::min(confidence * kConfidenceBins, last)) : 0;
}

Survival AcceptanceModel::survival(const DraftOffer& offer, const PositionRates& own) const {
  Survival survival(offer.drafts);
  double all = 1, usual = kPriorChance, chance = usual;
  for (int j = 0; j < offer.drafts; ++j) {
    if (j < offer.forced) {
      chance = 1;
    } else if (offer.match_length > 0) {
      // Each accepted draft lengthens the match.
      const int length = offer.match_length + j - offer.forced;
      chance =
          by_match_[match_bin(length)].estimate(length / (length + kEvenOddsMatch), kBinWeight);
    } else {
      // A position that is seldom reached is taken to behave like the one before it, and a request
      // to keep half of its lead over the others.
      const double lead = chance - usual;
      usual = by_position_[j].estimate(usual, j == 0 ? kPriorWeight : kPositionWeight);
      chance = own[j].estimate(std::clamp(usual + lead / 2, 0.0, 1.0), kOthersWeight);
    }
    survival[j] = all *= chance;
  }
  return survival;
}

Survival AcceptanceModel::survival(std::span<const float> confidence) const {
  Survival survival(confidence.size());
  double all = 1;
  for (size_t j = 0; j < confidence.size(); ++j) {
    const int bin = confidence_bin(confidence[j]);
    survival[j] = all *= by_confidence_[bin].estimate((bin + 0.5) / kConfidenceBins, kBinWeight);
  }
  return survival;
}

double AcceptanceModel::mean_confident_chance() const {
  DecayedRate all;
  for (const DecayedRate& bin : by_confidence_)
    all.trials += bin.trials, all.successes += bin.successes;
  return all.estimate(kPriorChance, kPriorWeight);
}

void AcceptanceModel::decay() {
  for (DecayedRate& rate : by_position_) rate.decay(kPositionDecay);
}

void AcceptanceModel::record(PositionRates& own, int drafted, int accepted, int batch_size) {
  for (DecayedRate& rate : own) rate.decay(kOwnDecay);
  for (int j = 0; j < drafted && j <= accepted; ++j) {
    own[j].add(j < accepted);
    by_position_[j].add(j < accepted, 1.0 / batch_size);
  }
}

void AcceptanceModel::record(std::span<const float> confidence, int accepted) {
  for (DecayedRate& bin : by_confidence_) bin.decay(kConfidenceDecay);
  for (int j = 0; j < std::ssize(confidence) && j <= accepted; ++j) {
    by_confidence_[confidence_bin(confidence[j])].add(j < accepted);
  }
}

void AcceptanceModel::record(const DraftOffer& offer, std::span<const int32_t> tokens) {
  tokens = tokens.subspan(std::min<size_t>(offer.forced, tokens.size()));
  for (int j = 0; j < std::min(std::ssize(offer.matched), std::ssize(tokens)); ++j) {
    DecayedRate& rate = by_match_[match_bin(offer.match_length + j)];
    rate.decay(kMatchDecay);
    rate.add(offer.matched[j] == tokens[j]);
    if (offer.matched[j] != tokens[j]) return;
  }
}

}  // namespace draftline
