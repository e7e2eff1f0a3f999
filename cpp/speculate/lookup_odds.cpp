#include "speculate/lookup_odds.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace draftline {
namespace {

constexpr double kEvenOddsLength = 2.5;  // before anything is measured
constexpr double kPriorMatches = 4;
constexpr double kFade = 0.99;
constexpr double kLeastCycles = 2;  // of the drafter's, to judge it by
constexpr double kSpread = 1.5;     // of the tokens that a cycle yields

}  // namespace

// Two classes for each doubling.
int LookupOdds::class_of(int length) {
  const auto capped = static_cast<unsigned>(std::min(length, kLongestMatch));
  return static_cast<int>(std::bit_width(capped * capped));
}

// Each accepted draft makes the match one longer.
Survival LookupOdds::survival(const Match& match) const {
  Survival survival;
  double all = 1;
  for (int length = match.length; survival.size() < match.drafts.size(); ++length) {
    all *= next_token_[class_of(length)].chance(length / (length + kEvenOddsLength), kPriorMatches);
    survival.push_back(all);
  }
  return survival;
}

void LookupOdds::observe(const Match& match, std::span<const int32_t> tokens) {
  for (size_t j = 0; j < std::min(match.drafts.size(), tokens.size()); ++j) {
    const bool held = match.drafts[j] == tokens[j];
    Tally& tally = next_token_[class_of(match.length + static_cast<int>(j))];
    tally.fade(kFade);
    tally.add(held);
    if (!held) return;
  }
}

// Each side's profit is its tokens, less those that its time would yield at the going rate.
int LookupOdds::choose(const Match& match) const {
  const Yield& rival = drafter_[class_of(match.length)];
  if (rival.cycles < kLeastCycles) return 0;
  const double rate = overall_.tokens / overall_.seconds;
  // The drafter has the benefit of the doubt, which grows while it goes untried.
  double best_profit =
      (rival.tokens - rate * rival.seconds) / rival.cycles + kSpread / std::sqrt(rival.cycles);
  int best = 0, drafts = 0;
  double tokens = 1;
  for (const double chance : survival(match)) {
    tokens += chance;
    if (std::ranges::count(kDraftLadder, ++drafts) == 0) continue;
    if (const double profit = tokens - rate * verifying_.of(drafts); profit > best_profit) {
      best = drafts;
      best_profit = profit;
    }
  }
  return best;
}

void LookupOdds::record(const Match& match, bool looked_up, int drafted, int accepted,
                        CycleSeconds seconds) {
  const bool asked = !looked_up && drafted > 0;
  verifying_.record(drafted, seconds.verifying);
  if (asked) drafting_.record(drafted, seconds.drafting);
  if (verifying_.reach() < 0) return;
  // The tables are not misled by a cycle that was interrupted, or that recorded a graph.
  const Yield cycle{1, accepted + 1.0,
                    verifying_.of(drafted) + (asked ? drafting_.of(drafted, 0) : 0)};
  overall_.fade(kFade);
  overall_.add(cycle);
  Yield& rival = drafter_[class_of(match.length)];
  rival.fade(kFade);
  if (!looked_up) rival.add(cycle);
}

}  // namespace draftline
