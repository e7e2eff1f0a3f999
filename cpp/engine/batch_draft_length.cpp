#include "engine/batch_draft_length.h"

#include <algorithm>
#include <numbers>

namespace draftline {
namespace {

constexpr int kTrials = 3;  // the first two runs of a shape are slow

}  // namespace

int size_class(int requests) {
  // 42 is the most that leave room for two drafts each.
  constexpr int kSizes[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 42, 64, 96, kMaxLogitRows};
  return *std::ranges::lower_bound(kSizes, requests);
}

// The first draft bears the whole cost of the drafter's pass, so more may pay where one does not.
// That is worth a trial unless its row cost as much as a plain one.
bool BatchDraftLength::SizeClass::promising() const {
  return length.choose(ceiling) == ceiling || (ceiling == 1 && least_cost[1] < 2 * least_cost[0]);
}

int BatchDraftLength::choose(int requests, int most) {
  SizeClass& own = classes_[size_class(requests)];
  if (requests == 1) return own.length.choose(most);
  if (own.trials == kTrials && own.ceiling < most && own.promising()) {
    own.ceiling = 2 * own.ceiling + 1;
    own.trials = 0;
  }
  return own.length.choose(std::min(most, own.ceiling));
}

void BatchDraftLength::record(int requests, int drafted, std::span<int> accepted, double seconds) {
  // A step has one cost, so one request stands for it. Stepping through their ranks by the golden
  // ratio follows the batch's acceptance much more closely than picking at random would.
  quantile_ = std::fmod(quantile_ + std::numbers::phi, 1);
  const auto sample = accepted.begin() + static_cast<int>(quantile_ * std::ssize(accepted));
  std::ranges::nth_element(accepted, sample);

  SizeClass& own = classes_[size_class(requests)];
  const double cost = seconds / requests;
  own.length.record(drafted, *sample, cost);
  if (drafted < 2) own.least_cost[drafted] = std::min(own.least_cost[drafted], cost);
  if (drafted == own.ceiling) own.trials = std::min(own.trials + 1, kTrials);
}

}  // namespace draftline
