#pragma once

#include <span>
#include <vector>

#include "speculate/acceptance.h"
#include "speculate/cycle_costs.h"

namespace draftline {

// Each length has to be timed and, on a GPU, captured, so only a few are in use.
inline constexpr double kDraftLadder[] = {0.25, 0.5, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47};

struct CycleSeconds {
  double drafting = 0;
  double verifying = 0;
};

// A step's draft rows, shared out.
struct Allotment {
  std::vector<int> drafts;  // for each request, and then for each filler
  double mean = 0;
  int longest = 0;  // or more
};

// Chooses the draft lengths for steps of about one size, for the most expected tokens per second.
// It takes a mean length from the ladder, by what each has been measured to cost, and gives the
// rows to the drafts that are likeliest to be accepted, whichever request they belong to.
class DraftLength {
 public:
  // Steps have up to `size` requests. With `padded`, fillers bring them to that size, and a pass's
  // shape must follow from the mean alone: then all have a draft or none does, and no draft is over
  // about twice the mean.
  DraftLength(int size, bool padded) : size_(size), padded_(padded) {}

  // A request has as many entries as it can use drafts.
  Allotment choose(std::span<const Survival> requests) const;
  void record(const Allotment& allotment, CycleSeconds seconds);
  // A lone request's drafter gave fewer drafts than were asked of it.
  void record_short(const Allotment& allotment, int drafted, CycleSeconds seconds);

 private:
  struct Bid {
    double rank;
    double gain;  // in expected tokens
    int request;
    int position;
  };

  std::vector<double> means(int most) const;
  std::vector<Bid> bids(std::span<const Survival> requests, int longest) const;

  int size_;
  bool padded_;
  CycleCosts verifying_;  // per request
  CycleCosts drafting_;   // per request that has drafts
};

}  // namespace draftline
