#include "speculate/acceptance.h"

#include <algorithm>

namespace draftline {
namespace {

constexpr double kPriorAcceptance = 0.7;
constexpr double kPriorWeight = 2;  // like all weights here, in trials
constexpr double kUsualWeight = 6;
constexpr double kPresumedWeight = 0.5;
constexpr double kClaimWeight = 4;
constexpr double kBinFade = 0.999;

}  // namespace

std::vector<double> Acceptance::chances(int drafts) const {
  std::vector<double> chances(drafts);
  // A position that is seldom reached is taken to behave like the one before it.
  double chance = kPriorAcceptance;
  for (int j = 0; j < drafts; ++j) chances[j] = chance = positions_[j].chance(chance, kPriorWeight);
  return chances;
}

Survival Acceptance::survival(std::span<const double> usual) const {
  Survival survival(usual.size());
  double all = 1;
  double lead = 0;  // over the usual chance at the position before, of which half carries over
  for (size_t j = 0; j < usual.size(); ++j) {
    const double chance =
        positions_[j].chance(std::clamp(usual[j] + lead / 2, 0.0, 1.0), kUsualWeight);
    lead = chance - usual[j];
    survival[j] = all *= chance;
  }
  return survival;
}

void Acceptance::record(int drafted, int accepted, double weight) {
  for (int j = 0; j < drafted && j <= accepted; ++j) positions_[j].add(j < accepted, weight);
}

void Acceptance::presume(int position, double chance) {
  positions_[position].add(chance, kPresumedWeight);
}

void Acceptance::fade(double factor) {
  for (Tally& position : positions_) position.fade(factor);
}

int Calibration::bin_of(float confidence) {
  return confidence > 0 ? static_cast<int>(std::min(confidence * kBins, kBins - 1.0F)) : 0;
}

double Calibration::chance(float confidence) const {
  const int bin = bin_of(confidence);
  return bins_[bin].chance((bin + 0.5) / kBins, kClaimWeight);
}

double Calibration::usual_chance() const {
  Tally all;
  for (const Tally& bin : bins_) all = {all.tried + bin.tried, all.held + bin.held};
  return all.chance(kPriorAcceptance, kPriorWeight);
}

void Calibration::record(std::span<const float> confidence, int accepted) {
  for (Tally& bin : bins_) bin.fade(kBinFade);
  for (int j = 0; j < std::ssize(confidence) && j <= accepted; ++j) {
    bins_[bin_of(confidence[j])].add(j < accepted);
  }
}

}  // namespace draftline
