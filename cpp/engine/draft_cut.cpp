#include "engine/draft_cut.h"

#include <algorithm>
#include <cmath>

namespace draftline {
namespace {

constexpr double kPriorWeight = 4;  // in drafts, of taking a confidence at its word
constexpr double kBinFade = 0.999;
constexpr double kRateFade = 0.97;
constexpr int kLongestPause = 32;

}  // namespace

int DraftCut::bin_of(float confidence) {
  return confidence > 0 ? static_cast<int>(std::min(confidence * kBins, kBins - 1.0F)) : 0;
}

double DraftCut::chance(int bin) const {
  const double prior = (bin + 0.5) / kBins;
  return (bins_[bin].accepted + kPriorWeight * prior) / (bins_[bin].reached + kPriorWeight);
}

int DraftCut::choose(std::span<const float> confidence) {
  // Time that this cycle does not take goes to later ones, which turn it into tokens at this rate.
  const double rate = std::max(seconds_ > 0 ? tokens_ / seconds_ : 0, 1 / costs_.of(0));
  verified_.clear();
  size_t best = 0;
  double best_profit = -HUGE_VAL, expected = 0, survival = 1;
  for (const float each : confidence) {
    verified_.push_back(bin_of(each));
    survival *= chance(verified_.back());
    expected += survival;
    const double profit = expected - rate * costs_.of(static_cast<int>(verified_.size()));
    if (profit > best_profit) {
      best = verified_.size();
      best_profit = profit;
    }
  }
  verified_.resize(best);
  return static_cast<int>(best);
}

void DraftCut::record(int accepted, double drafting_seconds, double verifying_seconds) {
  const int verified = static_cast<int>(verified_.size());
  costs_.record(verified, verifying_seconds);
  for (Bin& bin : bins_) bin = {bin.reached * kBinFade, bin.accepted * kBinFade};
  for (int j = 0; j < verified && j <= accepted; ++j) {
    bins_[verified_[j]].reached += 1;
    bins_[verified_[j]].accepted += j < accepted ? 1 : 0;
  }

  const double seconds = drafting_seconds + verifying_seconds;
  tokens_ = tokens_ * kRateFade + accepted + 1;
  seconds_ = seconds_ * kRateFade + seconds;
  // One cycle that pays ends the pauses, so that a drafter which recovers is soon in use again.
  const double plain = costs_.of(0);
  const bool pays = tokens_ * plain > seconds_ || (accepted + 1) * plain > seconds;
  pause_left_ = pause_ = pays ? 0 : std::min(2 * pause_ + 1, kLongestPause);
}

void DraftCut::record_plain(double seconds) {
  costs_.record(0, seconds);
  pause_left_ = std::max(pause_left_ - 1, 0);
}

}  // namespace draftline
