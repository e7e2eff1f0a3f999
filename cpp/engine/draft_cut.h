#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/cycle_costs.h"

namespace draftline {

// Decides, once a block is drafted, how much of it to verify. On a CPU each row has its price, and
// the drafter's confidence tells a run of boilerplate from a point where anything may follow.
class DraftCut {
 public:
  // False while drafting is paused for not paying.
  bool worth_drafting() const { return pause_left_ == 0; }

  // From 1 to all of the drafts: as many as are expected to yield tokens at the going rate.
  int choose(std::span<const float> confidence);

  // The outcome of the latest choice.
  void record(int accepted, double drafting_seconds, double verifying_seconds);
  // A cycle without drafts.
  void record_plain(double seconds);

 private:
  static constexpr int kBins = 10;

  // How often drafts of about one confidence were accepted, when all before them were.
  struct Bin {
    double reached = 0;
    double accepted = 0;
  };

  static int bin_of(float confidence);
  double chance(int bin) const;

  CycleCosts costs_;  // of verifying alone
  std::array<Bin, kBins> bins_;
  std::vector<int> verified_;  // the bins of the latest choice
  double tokens_ = 0;          // over the recent cycles with drafts
  double seconds_ = 0;
  int pause_ = 0;  // in cycles
  int pause_left_ = 0;
};

}  // namespace draftline
