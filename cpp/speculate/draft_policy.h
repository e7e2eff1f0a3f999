#pragma once

#include <map>
#include <span>

#include "speculate/draft_cut.h"
#include "speculate/draft_length.h"
#include "speculate/lookup_odds.h"

namespace draftline {

// The least of a few batch sizes that holds `requests`, of which there are up to kMaxLogitRows.
int size_class(int requests);

// What became of one request's drafts.
struct Outcome {
  Acceptance* own;  // that request's record
  int drafted;
  int accepted;
  std::span<const float> confidence;  // the drafter's in each draft; may be empty
};

// All that a session or a batch has learnt about when drafting pays. It fades, so what did not pay
// is tried again later.
class DraftPolicy {
 public:
  // What a request with the record `own` can expect of up to `drafts` drafts.
  Survival survival(const Acceptance& own, int drafts) const;
  // One step, with an outcome for every request in it.
  void record(std::span<const Outcome> outcomes);

  // A draft row that is nearly free beside one request is dear once the batch fills the device, so
  // each class of sizes has costs of its own.
  DraftLength& length(int requests, bool padded);
  // Takes the place of that for a lone request whose drafts can be rated before they are verified.
  DraftCut& cut() { return cut_; }
  LookupOdds& lookup() { return lookup_; }

 private:
  Acceptance usual_;
  Calibration calibration_;
  std::map<int, DraftLength> lengths_;
  DraftCut cut_;
  LookupOdds lookup_;
};

}  // namespace draftline
