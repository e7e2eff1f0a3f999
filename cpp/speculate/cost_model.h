#pragma once

#include <cmath>
#include <cstdint>
#include <map>

namespace draftline {

// The measured seconds of one part of a speculative step, by the number of drafts. In a batch that
// number is the mean over the requests.
//
// A machine's speed drifts by more than two draft lengths differ, so the model is
//   log(seconds) = machine speed + offset[drafts].
// A sample taken just after the length changes updates its offset; later samples update the speed.
class CostModel {
 public:
  // A lower confidence bound, so that a length whose time is stale gets tried again. A length
  // without samples is extrapolated, and `prior` stands in while there are no samples at all.
  double seconds(double drafts, double prior = 1) const;
  // The most drafts whose time is known; negative if there are none.
  double longest_known() const;
  // The mean relative error of a prediction.
  double noise() const { return noise_; }
  void record(double drafts, double seconds);

 private:
  struct Entry {
    double offset = HUGE_VAL;
    int64_t samples = 0;
    int64_t offset_updates = 0;
    int64_t last_used = 0;  // in steps
  };

  bool known(const Entry& entry) const;
  double lower_bound(const Entry& entry) const;

  std::map<double, Entry> entries_;
  int64_t steps_ = 0;
  double speed_ = 0;
  double noise_ = 0.03;
};

}  // namespace draftline
