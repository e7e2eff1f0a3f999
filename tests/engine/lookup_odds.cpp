// Choosing between an n-gram match and the drafter, on a simulated clock.
#include "speculate/lookup_odds.h"

#include <random>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kCycles = 3000;
constexpr int kDrafts = 7;
constexpr double kDrafting = 0.3;  // like all costs here, in plain cycles

// Half the cycles have a short match and half a long one. These are the chances of each draft.
struct Text {
  double drafter, short_match, long_match;
};

enum class Use { Never, Long, Judged };

double simulate(const Text& text, double per_row, Use use) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
  const auto run_length = [&](double chance, int most) {
    int length = 0;
    while (length < most && random() * 0x1p-32 < chance) ++length;
    return length;
  };
  LookupOdds odds;
  double clock = 0, made = 0;
  for (int cycle = 0; cycle < kCycles; ++cycle) {
    const bool is_long = cycle % 2 == 0;
    const Match match{is_long ? kLongestMatch : 2, std::vector<int32_t>(kLookupDrafts)};
    const int holds = run_length(is_long ? text.long_match : text.short_match, kLookupDrafts);
    const int taken = use == Use::Judged            ? odds.choose(match)
                      : use == Use::Long && is_long ? kLookupDrafts
                                                    : 0;
    const int drafted = taken > 0 ? taken : kDrafts;
    const int accepted = taken > 0 ? std::min(holds, taken) : run_length(text.drafter, kDrafts);
    const CycleSeconds seconds{taken > 0 ? 0 : kDrafting, 1 + per_row * drafted};

    std::vector<int32_t> tokens(accepted + 1);
    if (holds <= accepted) tokens[holds] = 1;
    odds.observe(match, tokens);
    odds.record(match, taken > 0, drafted, accepted, seconds);
    clock += seconds.drafting + seconds.verifying;
    made += accepted + 1;
  }
  return made / clock;
}

void expect_best(const char* what, const Text& text, double per_row) {
  const double never = simulate(text, per_row, Use::Never);
  const double always = simulate(text, per_row, Use::Long);
  const double judged = simulate(text, per_row, Use::Judged);
  const std::string result =
      concat(what, ", ", per_row, " a row: ", judged, " times plain, against ", never,
             " with no match and ", always, " with every long one");
  expect(judged >= 0.96 * std::max(never, always), result);
  passed(result);
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  for (const double per_row : {0.01, 0.15}) {
    expect_best("long matches hold", {0.75, 0.3, 0.97}, per_row);
    expect_best("they mislead", {0.75, 0.3, 0.3}, per_row);
    expect_best("the drafter is better still", {0.98, 0.3, 0.8}, per_row);
  }
}

}  // namespace draftline::smoke
