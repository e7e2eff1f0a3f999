#include "engine/cycle_costs.h"

#include <algorithm>
#include <cstdlib>

namespace draftline {
namespace {

constexpr int64_t kCostLifetime = 512;  // in cycles
constexpr double kOverheadRows = 6;     // a guess at a cycle's fixed cost, until it is measured

}  // namespace

double CycleCosts::Cost::least() const {
  const auto count = std::min<size_t>(samples, recent.size());
  return *std::min_element(recent.begin(), recent.begin() + count);
}

bool CycleCosts::trusted(const Cost& cost) const {
  return cost.samples >= std::ssize(cost.recent) && cycles_ - cost.last_used < kCostLifetime;
}

double CycleCosts::of(int drafts) const {
  const Cost& own = costs_[drafts];
  if (trusted(own)) return own.least();
  int nearest = -1;
  for (int other = 0; other <= kMaxDrafts; ++other) {
    const bool closer = nearest < 0 || std::abs(other - drafts) <= std::abs(nearest - drafts);
    if (closer && trusted(costs_[other])) nearest = other;
  }
  if (nearest < 0) return 1;
  const double share = std::min(1.0, (drafts + kOverheadRows) / (nearest + kOverheadRows));
  const double guess = costs_[nearest].least() * share;
  return own.samples > 0 ? std::min(guess, own.least()) : guess;
}

void CycleCosts::record(int drafts, double seconds) {
  Cost& cost = costs_[drafts];
  cost.recent[cost.samples++ % cost.recent.size()] = seconds;
  cost.last_used = ++cycles_;
}

}  // namespace draftline
