#include "engine/draft_length.h"

#include <algorithm>

namespace draftline {
namespace {

constexpr double kFade = 0.985;  // of the acceptance counts, per cycle
constexpr double kPriorAcceptance = 0.7;
constexpr double kPriorWeight = 2;  // in cycles

// Each length has to be timed and, on a GPU, captured, so only a few are in use. With the anchor
// they make 1, 2, 4, 6, 8, 12, 16, 24, 32 and 48 rows.
bool on_ladder(int drafts) {
  constexpr int kLadder[] = {0, 1, 3, 5, 7, 11, 15, 23, 31, 47};
  return std::ranges::count(kLadder, drafts) != 0;
}

}  // namespace

int DraftLength::choose(int most) const {
  int best = 0;
  double best_rate = 1 / costs_.of(0);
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
    if (const double rate = expected / costs_.of(drafts); rate > best_rate) {
      best = drafts;
      best_rate = rate;
    }
  }
  return best;
}

void DraftLength::record(int drafted, int accepted, double seconds) {
  costs_.record(drafted, seconds);
  for (int j = 0; j < kMaxDrafts; ++j) {
    reached_[j] = reached_[j] * kFade + (j < drafted && j <= accepted ? 1 : 0);
    accepted_[j] = accepted_[j] * kFade + (j < accepted ? 1 : 0);
  }
}

}  // namespace draftline
