#pragma once

#include <span>
#include <vector>

#include "speculate/draft_length.h"

namespace draftline {

// Decides for a lone request, from the drafter's confidence, how far to draft and how much of that
// to verify. Confidence tells a run of boilerplate from a point where anything may follow.
class DraftCut {
 public:
  // False while drafting is paused for not paying.
  bool worth_drafting() const { return pause_left_ == 0; }

  // For a drafter that takes a pass for each draft: whether one more is expected to repay it.
  bool worth_another(std::span<const float> confidence) const;

  // From 1 to all of the drafts: as many as are expected to yield tokens at the going rate.
  int choose(std::span<const float> confidence);

  // The outcome of the latest choice.
  void record(int accepted, CycleSeconds seconds);
  // A cycle without drafts.
  void record_plain(double seconds);

 private:
  double rate() const;

  CycleCosts verifying_;
  CycleCosts per_draft_;  // the time of drafting, over the drafts made
  Calibration calibration_;
  size_t drafted_ = 0;           // before the latest choice
  std::vector<float> verified_;  // the confidences that it kept
  double tokens_ = 0;            // over the recent cycles with drafts
  double seconds_ = 0;
  int pause_ = 0;  // in cycles
  int pause_left_ = 0;
};

}  // namespace draftline
