#include "speculate/draft_cut.h"

#include <algorithm>
#include <cmath>

namespace draftline {
namespace {

constexpr double kRateFade = 0.97;
constexpr int kLongestPause = 128;

}  // namespace

// Time that this cycle does not take goes to later ones, which turn it into tokens at this rate.
double DraftCut::rate() const {
  return std::max(seconds_ > 0 ? tokens_ / seconds_ : 0, 1 / verifying_.of(0));
}

bool DraftCut::worth_another(std::span<const float> confidence) const {
  double survival = calibration_.usual_chance();
  for (const float each : confidence) survival *= calibration_.chance(each);
  const auto drafts = static_cast<double>(confidence.size());
  const double row = std::max(verifying_.of(drafts + 1) - verifying_.of(drafts), 0.0);
  return survival > rate() * (per_draft_.of(0, HUGE_VAL) + row);
}

int DraftCut::choose(std::span<const float> confidence) {
  const double going_rate = rate();
  int best = 0;
  double best_profit = -HUGE_VAL, expected = 0, survival = 1;
  for (int drafts = 1; drafts <= std::ssize(confidence); ++drafts) {
    survival *= calibration_.chance(confidence[drafts - 1]);
    expected += survival;
    if (const double profit = expected - going_rate * verifying_.of(drafts); profit > best_profit) {
      best = drafts;
      best_profit = profit;
    }
  }
  drafted_ = confidence.size();
  verified_.assign(confidence.begin(), confidence.begin() + best);
  return best;
}

void DraftCut::record(int accepted, CycleSeconds seconds) {
  verifying_.record(static_cast<double>(verified_.size()), seconds.verifying);
  per_draft_.record(0, seconds.drafting / static_cast<double>(drafted_));
  calibration_.record(verified_, accepted);

  const double total = seconds.drafting + seconds.verifying;
  tokens_ = tokens_ * kRateFade + accepted + 1;
  seconds_ = seconds_ * kRateFade + total;
  // One cycle that pays ends the pauses, so that a drafter which recovers is soon in use again.
  const double plain = verifying_.of(0);
  const bool pays = tokens_ * plain > seconds_ || (accepted + 1) * plain > total;
  pause_left_ = pause_ = pays ? 0 : std::min(2 * pause_ + 1, kLongestPause);
}

void DraftCut::record_plain(double seconds) {
  verifying_.record(0, seconds);
  pause_left_ = std::max(pause_left_ - 1, 0);
}

}  // namespace draftline
