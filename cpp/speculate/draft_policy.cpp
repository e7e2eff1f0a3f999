#include "speculate/draft_policy.h"

#include <algorithm>

namespace draftline {
namespace {

// Per step. Forgetting faster takes a drafter up again sooner, but spends more on a hopeless one.
constexpr double kUsualFade = 0.994;
constexpr double kOwnFade = 0.985;

}  // namespace

int size_class(int requests) {
  // 42 is the most that leave room for two drafts each.
  constexpr int kSizes[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 42, 64, 96, kMaxLogitRows};
  return *std::ranges::lower_bound(kSizes, requests);
}

Survival DraftPolicy::survival(const Acceptance& own, int drafts) const {
  return own.survival(usual_.chances(drafts));
}

void DraftPolicy::record(std::span<const Outcome> outcomes) {
  usual_.fade(kUsualFade);
  for (const auto& [own, drafted, accepted, confidence] : outcomes) {
    usual_.record(drafted, accepted, 1.0 / static_cast<double>(outcomes.size()));
    own->fade(kOwnFade);
    own->record(drafted, accepted);
    if (confidence.empty()) continue;
    calibration_.record(confidence, accepted);
    // Verification says nothing of the drafts after a rejected one, but their confidence does.
    for (int j = accepted + 1; j < std::ssize(confidence); ++j) {
      own->presume(j, calibration_.chance(confidence[j]));
    }
  }
}

DraftLength& DraftPolicy::length(int requests, bool padded) {
  const int size = size_class(requests);
  return lengths_.try_emplace(size, size, padded).first->second;
}

}  // namespace draftline
