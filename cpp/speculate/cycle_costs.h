#pragma once

#include <cmath>
#include <cstdint>
#include <map>

namespace draftline {

// What some part of a cycle takes with each number of drafts, in seconds, as lately measured. For a
// batch that number is the mean over its requests.
//
// A machine's speed drifts by more than two lengths differ, so times from far apart cannot be
// compared. Each cost is therefore a level of its own on top of a pace that all share. A change of
// length shows the levels, and staying with one shows the pace.
class CycleCosts {
 public:
  // A cost is put on the low side by as much as it is in doubt, so that a length which might win
  // gets measured. `blind` is the guess while no cost at all is known.
  double of(double drafts, double blind = 1) const;
  // The most drafts whose cost is known; negative if there are none.
  double reach() const;
  // How far a time lies from the expected one, on average, as a share of it.
  double noise() const { return noise_; }
  void record(double drafts, double seconds);

 private:
  struct Cost {
    double level = HUGE_VAL;  // like the pace and the noise, a logarithm
    int64_t samples = 0;
    int64_t comparisons = 0;
    int64_t last_used = 0;
  };

  bool trusted(const Cost& cost) const;
  double hopeful(const Cost& cost) const;

  std::map<double, Cost> costs_;
  int64_t cycles_ = 0;
  double pace_ = 0;
  double noise_ = 0.03;
};

}  // namespace draftline
