// Cutting drafts by confidence, on a simulated clock.
#include "speculate/draft_cut.h"

#include <array>
#include <random>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kDrafts = 7;
constexpr double kDrafting = 0.45;  // like all costs here, in plain cycles

double verifying(int drafts) { return 1 + 0.15 * drafts; }

// Each draft is easy or hard, with equal chances. What it claims need not be what comes true.
struct Text {
  std::array<float, 2> claimed;
  std::array<double, 2> actual;
};

// The speed-up over plain decoding. Without a `cut`, `fixed` drafts are verified.
double simulate(DraftCut* cut, int fixed, const Text& text, int tokens) {
  std::mt19937 random(tokens);
  double clock = 0;
  int made = 0;
  for (; made < tokens; ++made) {
    if (cut && !cut->worth_drafting()) {
      cut->record_plain(verifying(0));
      clock += verifying(0);
      continue;
    }
    std::array<float, kDrafts> confidence{};
    int right = 0;
    for (int j = 0; j < kDrafts; ++j) {
      const size_t kind = random() % 2;
      confidence[j] = text.claimed[kind];
      if (right == j && random() * 0x1p-32 < text.actual[kind]) ++right;
    }
    const int verified = cut ? cut->choose(confidence) : fixed;
    expect(verified >= 1 && verified <= kDrafts, "it chose ", verified, " drafts");
    const int accepted = std::min(right, verified);
    if (cut) cut->record(accepted, {kDrafting, verifying(verified)});
    clock += kDrafting + verifying(verified);
    made += accepted;
  }
  return made / clock;
}

void expect_share(const char* what, DraftCut& cut, const Text& text, int tokens, double share) {
  double best = 1;
  for (int fixed = 1; fixed <= kDrafts; ++fixed) {
    best = std::max(best, simulate(nullptr, fixed, text, tokens));
  }
  const double speed = simulate(&cut, 0, text, tokens);
  const std::string result =
      concat(what, ": ", speed, " times plain, where the best fixed length gives ", best);
  expect(speed >= share * best, result);
  passed(result);
}

// The same for a drafter that takes a pass for each draft.
double simulate_passes(DraftCut* cut, int fixed, const Text& text) {
  constexpr double kPass = 0.2;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
  double clock = 0, made = 0;
  for (int cycle = 0; cycle < 5000; ++cycle, ++made) {
    if (cut && !cut->worth_drafting()) {
      cut->record_plain(verifying(0));
      clock += verifying(0);
      continue;
    }
    std::vector<float> confidence;
    int right = 0;
    do {
      const size_t kind = random() % 2;
      if (right == std::ssize(confidence) && random() * 0x1p-32 < text.actual[kind]) ++right;
      confidence.push_back(text.claimed[kind]);
    } while (std::ssize(confidence) < fixed && (!cut || cut->worth_another(confidence)));
    const int verified = cut ? cut->choose(confidence) : fixed;
    const CycleSeconds seconds{kPass * static_cast<double>(confidence.size()), verifying(verified)};
    if (cut) cut->record(std::min(right, verified), seconds);
    clock += seconds.drafting + seconds.verifying;
    made += std::min(right, verified);
  }
  return made / clock;
}

void expect_passes_to_stop(const Text& text) {
  double best = 1;
  for (int fixed = 1; fixed <= kDrafts; ++fixed) {
    best = std::max(best, simulate_passes(nullptr, fixed, text));
  }
  DraftCut cut;
  const double speed = simulate_passes(&cut, kDrafts, text);
  const std::string result =
      concat("a pass a draft: ", speed, " times plain, where the best fixed length gives ", best);
  expect(speed >= best, result);
  passed(result);
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  const Text honest{{0.97F, 0.3F}, {0.97, 0.3}};
  DraftCut first, second, third;
  expect_share("honest confidence", first, honest, 20000, 1.03);
  expect_share("overconfidence", second, {{0.99F, 0.85F}, honest.actual}, 20000, 1.03);
  expect_share("always wrong", third, {honest.claimed, {0, 0}}, 512, 0.975);
  expect_share("right again", third, honest, 20000, 0.97);
  expect_passes_to_stop(honest);
}

}  // namespace draftline::smoke
