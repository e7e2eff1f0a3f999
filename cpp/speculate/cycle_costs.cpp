#include "speculate/cycle_costs.h"

#include <algorithm>

namespace draftline {
namespace {

constexpr int64_t kCostLifetime = 512;  // in cycles
constexpr double kOverheadRows = 6;     // a guess at a cycle's fixed cost, until it is measured
constexpr int64_t kFirstRuns = 3;       // a new shape is slow, so the least of these counts
constexpr double kDoubt = 0.2;  // times the noise; it grows as the root of the time out of use

// The shares of a surprise that go to each estimate.
constexpr double kLeastLevelGain = 0.1;
constexpr double kPaceGain = 0.4;
constexpr double kNoiseGain = 0.05;

}  // namespace

bool CycleCosts::trusted(const Cost& cost) const {
  return cost.samples >= kFirstRuns && cycles_ - cost.last_used < kCostLifetime;
}

double CycleCosts::hopeful(const Cost& cost) const {
  const auto idle = static_cast<double>(std::min(cycles_ - cost.last_used, kCostLifetime));
  return std::exp(pace_ + cost.level - kDoubt * noise_ * std::sqrt(idle));
}

double CycleCosts::of(double drafts, double blind) const {
  const auto own = costs_.find(drafts);
  if (own != costs_.end() && trusted(own->second)) return hopeful(own->second);
  double nearest = HUGE_VAL;
  for (const auto& [other, cost] : costs_) {
    if (trusted(cost) && std::abs(other - drafts) <= std::abs(nearest - drafts)) nearest = other;
  }
  if (nearest == HUGE_VAL) return blind;
  const double known = hopeful(costs_.at(nearest));
  // A longer draft's rows are taken to cost half of what those so far did.
  const auto& [fewest, first] = *costs_.begin();
  const double rise =
      fewest < nearest ? std::max(known - hopeful(first), 0.0) / (nearest - fewest) : 0;
  const double guess = drafts < nearest
                           ? known * (drafts + kOverheadRows) / (nearest + kOverheadRows)
                           : known + rise * (drafts - nearest) / 2;
  return own != costs_.end() ? std::min(guess, hopeful(own->second)) : guess;
}

double CycleCosts::reach() const {
  double most = -1;
  for (const auto& [drafts, cost] : costs_) most = trusted(cost) ? drafts : most;
  return most;
}

void CycleCosts::record(double drafts, double seconds) {
  const double level = std::log(std::max(seconds, 1e-9)) - pace_;
  Cost& cost = costs_[drafts];
  const bool changed = cost.last_used != cycles_;
  if (!trusted(cost)) {
    cost.level = std::min(cost.level, level);
    cost.comparisons = 0;
  }
  cost.last_used = ++cycles_;
  if (++cost.samples < kFirstRuns) return;

  // A cycle that was interrupted, or that recorded a graph, counts as merely a slow one.
  const double limit = 3 * noise_ + 0.01;
  const double surprise = std::clamp(level - cost.level, -limit, limit);
  noise_ += kNoiseGain * (std::abs(surprise) - noise_);
  double own = 0;
  if (changed || cost.comparisons < kFirstRuns) {
    own = std::max(1 / static_cast<double>(++cost.comparisons), kLeastLevelGain);
  }
  cost.level += own * surprise;
  pace_ += kPaceGain * (1 - own) * surprise;
}

}  // namespace draftline
