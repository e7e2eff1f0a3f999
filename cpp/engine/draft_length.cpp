#include "engine/draft_length.h"

#include <algorithm>
#include <cstdlib>

namespace draftline {
namespace {

constexpr double kFade = 0.985;  // of the acceptance counts, per cycle
constexpr double kPriorAcceptance = 0.7;
constexpr double kPriorWeight = 2;      // in cycles
constexpr int64_t kCostLifetime = 512;  // in cycles
constexpr double kOverheadRows = 6;     // a guess at a cycle's fixed cost, until it is measured

// Each length has to be timed and, on a GPU, captured, so only a few are in use. With the anchor
// they make 1, 2, 4, 6, 8, 12, 16, 24, 32 and 48 rows.
bool on_ladder(int drafts) {
  constexpr int kLadder[] = {0, 1, 3, 5, 7, 11, 15, 23, 31, 47};
  return std::ranges::count(kLadder, drafts) != 0;
}

}  // namespace

double DraftLength::Cost::least() const {
  const auto count = std::min<size_t>(samples, recent.size());
  return *std::min_element(recent.begin(), recent.begin() + count);
}

bool DraftLength::trusted(const Cost& cost) const {
  return cost.samples >= std::ssize(cost.recent) && cycles_ - cost.last_used < kCostLifetime;
}

// An unknown cost is guessed on the low side, so that a length which might win gets measured.
double DraftLength::cost_of(int drafts) const {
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

int DraftLength::choose(int most) const {
  int best = 0;
  double best_rate = 1 / cost_of(0);
  double expected = 1;  // tokens per cycle
  double survival = 1;  // the chance that all drafts so far are accepted
  double acceptance = kPriorAcceptance;
  for (int drafts = 1; drafts <= most; ++drafts) {
    // A position that is seldom reached is taken to behave like the one before it.
    acceptance =
        (accepted_[drafts - 1] + kPriorWeight * acceptance) / (reached_[drafts - 1] + kPriorWeight);
    survival *= acceptance;
    expected += survival;
    if (drafts < most && !on_ladder(drafts)) continue;
    if (const double rate = expected / cost_of(drafts); rate > best_rate) {
      best = drafts;
      best_rate = rate;
    }
  }
  return best;
}

void DraftLength::record(int drafted, int accepted, double seconds) {
  Cost& cost = costs_[drafted];
  cost.recent[cost.samples++ % cost.recent.size()] = seconds;
  cost.last_used = ++cycles_;
  for (int j = 0; j < kMaxDrafts; ++j) {
    reached_[j] = reached_[j] * kFade + (j < drafted && j <= accepted ? 1 : 0);
    accepted_[j] = accepted_[j] * kFade + (j < accepted ? 1 : 0);
  }
}

}  // namespace draftline
