// The draft length of a batch, on a simulated clock.
#include "engine/batch_draft_length.h"

#include <algorithm>
#include <random>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kSteps = 300;
constexpr int kBlock = 8;

// In units of one plain cycle of one request. A drafter's row costs a fifth of the target's.
double cost(double per_row, int requests, int drafts) {
  const double verifying = 1 + per_row * (requests * (1 + drafts) - 1);
  return drafts == 0 ? verifying : verifying + 0.2 * (1 + per_row * requests * kBlock);
}

// The speed-up over plain decoding, from a cold start.
double simulate(double per_row, int requests, double acceptance) {
  std::mt19937 random(requests);
  BatchDraftLength length;
  double clock = 0;
  int made = 0;
  for (int step = 0; step < kSteps; ++step) {
    const int drafts = length.choose(requests, std::min(kBlock, kMaxLogitRows / requests) - 1);
    std::vector<int> accepted(requests);
    for (int& count : accepted) {
      while (count < drafts && random() * 0x1p-32 < acceptance) ++count;
      made += count + 1;
    }
    length.record(requests, drafts, accepted, cost(per_row, requests, drafts));
    clock += cost(per_row, requests, drafts);
  }
  return made / clock / (requests / cost(per_row, requests, 0));
}

void expect_at_least(double least, double per_row, int requests, double acceptance) {
  const double speed = simulate(per_row, requests, acceptance);
  const std::string result = concat(requests, " requests at acceptance ", acceptance, " and ",
                                    per_row, " a row: ", speed, " times plain");
  expect(speed >= least, result);
  passed(result);
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  constexpr double kLikeGpu = 0.01;
  constexpr double kLikeCpu = 0.25;
  for (const int requests : {2, 8, 32, 64}) {
    for (const double acceptance : {0.0, 0.4, 0.7}) {
      for (const double per_row : {kLikeGpu, kLikeCpu}) {
        expect_at_least(0.95, per_row, requests, acceptance);
      }
    }
  }
  expect_at_least(1.6, kLikeGpu, 8, 0.75);
  expect_at_least(1.1, kLikeGpu, 32, 0.75);
}

}  // namespace draftline::smoke
