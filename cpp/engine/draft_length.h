#pragma once

#include <array>

#include "engine/cycle_costs.h"

namespace draftline {

// Chooses how many tokens to draft, for the most expected tokens per second. It learns what a
// cycle of each length costs and how often each draft position is accepted. Both memories fade, so
// a length that did not pay, or drafting as a whole, is tried again later.
class DraftLength {
 public:
  // From 0 to `most`.
  int choose(int most) const;
  void record(int drafted, int accepted, double seconds);

 private:
  CycleCosts costs_;
  std::array<double, kMaxDrafts> reached_{};   // how often all earlier drafts were accepted
  std::array<double, kMaxDrafts> accepted_{};  // and this one too
};

}  // namespace draftline
