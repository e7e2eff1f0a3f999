#include "engine/cycle_costs.h"

#include <algorithm>
#include <cmath>

namespace draftline {
namespace {

constexpr int64_t kCostLifetime = 512;  // in cycles
constexpr double kOverheadRows = 6;     // a guess at a cycle's fixed cost, until it is measured

}  // namespace

double CycleCosts::Cost::least() const {
  return *std::min_element(recent.begin(), recent.begin() + std::min(samples, std::ssize(recent)));
}

bool CycleCosts::trusted(const Cost& cost) const {
  return cost.samples >= std::ssize(cost.recent) && cycles_ - cost.last_used < kCostLifetime;
}

double CycleCosts::of(double drafts, double blind) const {
  const auto own = costs_.find(drafts);
  if (own != costs_.end() && trusted(own->second)) return own->second.least();
  double nearest = HUGE_VAL;
  for (const auto& [other, cost] : costs_) {
    if (trusted(cost) && std::abs(other - drafts) <= std::abs(nearest - drafts)) nearest = other;
  }
  if (nearest == HUGE_VAL) return blind;
  const double share = std::min(1.0, (drafts + kOverheadRows) / (nearest + kOverheadRows));
  const double guess = costs_.at(nearest).least() * share;
  return own != costs_.end() ? std::min(guess, own->second.least()) : guess;
}

double CycleCosts::reach() const {
  double most = -1;
  for (const auto& [drafts, cost] : costs_) most = trusted(cost) ? drafts : most;
  return most;
}

void CycleCosts::record(double drafts, double seconds) {
  Cost& cost = costs_[drafts];
  cost.recent[cost.samples++ % cost.recent.size()] = seconds;
  cost.last_used = ++cycles_;
}

}  // namespace draftline
