// The adaptive draft length, on a simulated clock.
#include "engine/draft_length.h"

#include <algorithm>
#include <random>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kMostDrafts = 15;

// In units of one plain cycle.
struct Costs {
  double drafting;
  double per_row;

  double of(int drafts) const { return drafts == 0 ? 1 : 1 + drafting + per_row * drafts; }
};

// The speed-up over plain decoding, when each draft is right with the chance `acceptance`.
double simulate(DraftLength& length, Costs costs, double acceptance, int tokens) {
  std::mt19937 random(tokens);
  double clock = 0;
  int made = 0;
  while (made < tokens) {
    const int drafts = length.choose(kMostDrafts);
    expect(drafts >= 0 && drafts <= kMostDrafts, "it chose ", drafts, " drafts");
    int accepted = 0;
    while (accepted < drafts && random() * 0x1p-32 < acceptance) ++accepted;
    length.record(drafts, accepted, costs.of(drafts));
    clock += costs.of(drafts);
    made += accepted + 1;
  }
  return made / clock;
}

double best_fixed(Costs costs, double acceptance) {
  double best = 1;
  double expected = 1;
  for (int drafts = 1; drafts <= kMostDrafts; ++drafts) {
    expected = 1 + acceptance * expected;
    best = std::max(best, expected / costs.of(drafts));
  }
  return best;
}

void expect_near_best(DraftLength& length, Costs costs, double acceptance, int tokens,
                      double share) {
  const double speed = simulate(length, costs, acceptance, tokens);
  const double best = best_fixed(costs, acceptance);
  const std::string result =
      concat("at acceptance ", acceptance, " and ", costs.per_row, " a row: ", speed,
             " times plain, where the best fixed length gives ", best);
  expect(speed >= share * best, result);
  passed(result);
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  constexpr Costs kLikeGpu{.drafting = 0.3, .per_row = 0.01};
  constexpr Costs kLikeCpu{.drafting = 0.3, .per_row = 0.15};
  for (const Costs costs : {kLikeGpu, kLikeCpu}) {
    for (const double acceptance : {0.5, 0.8, 1.0}) {
      DraftLength length;
      expect_near_best(length, costs, acceptance, 4000, 0.9);
    }
    // An always-wrong drafter costs little, and is taken up again when it turns out right.
    DraftLength length;
    expect_near_best(length, costs, 0, 512, 0.9);
    expect_near_best(length, costs, 0.9, 4000, 0.8);
  }
}

}  // namespace draftline::smoke
