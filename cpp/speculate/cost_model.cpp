#include "speculate/cost_model.h"

#include <algorithm>

namespace draftline {
namespace {

constexpr int64_t kLifetime = 512;   // of an unused entry, in steps
constexpr double kOverheadRows = 6;  // a step's fixed cost in rows, until it is measured
constexpr int64_t kFirstRuns = 3;    // a new shape is slow at first, so the fastest of these counts
constexpr double kExploration = 0.2;  // the bound's width, in noise per sqrt(unused steps)

// The shares of a residual that go to each estimate.
constexpr double kLeastOffsetGain = 0.1;
constexpr double kSpeedGain = 0.4;
constexpr double kNoiseGain = 0.05;

}  // namespace

bool CostModel::known(const Entry& entry) const {
  return entry.samples >= kFirstRuns && steps_ - entry.last_used < kLifetime;
}

double CostModel::lower_bound(const Entry& entry) const {
  const auto idle = static_cast<double>(std::min(steps_ - entry.last_used, kLifetime));
  return std::exp(speed_ + entry.offset - kExploration * noise_ * std::sqrt(idle));
}

double CostModel::seconds(double drafts, double prior) const {
  const auto own = entries_.find(drafts);
  if (own != entries_.end() && known(own->second)) return lower_bound(own->second);
  double nearest = HUGE_VAL;
  for (const auto& [other, entry] : entries_) {
    if (known(entry) && std::abs(other - drafts) <= std::abs(nearest - drafts)) nearest = other;
  }
  if (nearest == HUGE_VAL) return prior;
  const double base = lower_bound(entries_.at(nearest));
  // A longer draft's rows are taken to cost half as much as the measured ones.
  const auto& [fewest, first] = *entries_.begin();
  const double slope =
      fewest < nearest ? std::max(base - lower_bound(first), 0.0) / (nearest - fewest) : 0;
  const double guess = drafts < nearest
                           ? base * (drafts + kOverheadRows) / (nearest + kOverheadRows)
                           : base + slope * (drafts - nearest) / 2;
  return own != entries_.end() ? std::min(guess, lower_bound(own->second)) : guess;
}

double CostModel::longest_known() const {
  double most = -1;
  for (const auto& [drafts, entry] : entries_) most = known(entry) ? drafts : most;
  return most;
}

void CostModel::record(double drafts, double seconds) {
  const double offset = std::log(std::max(seconds, 1e-9)) - speed_;
  Entry& entry = entries_[drafts];
  const bool changed = entry.last_used != steps_;
  if (!known(entry)) {
    entry.offset = std::min(entry.offset, offset);
    entry.offset_updates = 0;
  }
  entry.last_used = ++steps_;
  if (++entry.samples < kFirstRuns) return;

  // A step that was interrupted, or that captured a CUDA graph, counts as merely a slow one.
  const double limit = 3 * noise_ + 0.01;
  const double residual = std::clamp(offset - entry.offset, -limit, limit);
  noise_ += kNoiseGain * (std::abs(residual) - noise_);
  double gain = 0;
  if (changed || entry.offset_updates < kFirstRuns) {
    gain = std::max(1 / static_cast<double>(++entry.offset_updates), kLeastOffsetGain);
  }
  entry.offset += gain * residual;
  speed_ += kSpeedGain * (1 - gain) * residual;
}

}  // namespace draftline
