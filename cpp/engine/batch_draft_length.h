#pragma once

#include <array>
#include <cmath>
#include <map>
#include <span>

#include "engine/draft_cut.h"
#include "engine/draft_length.h"

namespace draftline {

// The least of a few batch sizes that holds `requests`, of which there are up to kMaxLogitRows.
int size_class(int requests);

// Chooses one draft length for a whole step. A draft row that is nearly free beside one request is
// dear once the batch fills the device, so each class of sizes learns for itself.
//
// Trying a long draft on a large batch wastes many steps' worth of time. So a class of several
// requests starts with none, and tries a longer draft only while its longest shows promise.
class BatchDraftLength {
 public:
  // From 0 to `most`.
  int choose(int requests, int most);
  // `accepted` has each real request's count, which it may reorder, and `seconds` the whole step's
  // time.
  void record(int requests, int drafted, std::span<int> accepted, double seconds);

  // Takes the place of both for a lone request whose drafts can be rated before they are verified.
  DraftCut& cut() { return cut_; }

 private:
  struct SizeClass {
    DraftLength length;
    int ceiling = 0;
    int trials = 0;                                        // of the ceiling
    std::array<double, 2> least_cost{HUGE_VAL, HUGE_VAL};  // with no draft, and with one

    bool promising() const;
  };

  std::map<int, SizeClass> classes_;
  DraftCut cut_;
  double quantile_ = 0;
};

}  // namespace draftline
