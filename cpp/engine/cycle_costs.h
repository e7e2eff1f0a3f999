#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace draftline {

// What some part of a cycle takes with each number of drafts, in seconds, as lately measured. For a
// batch that number is the mean over its requests.
class CycleCosts {
 public:
  // An unknown cost is guessed on the low side, so that a length which might win gets measured.
  // `blind` is the guess while no cost at all is known.
  double of(double drafts, double blind = 1) const;
  // The most drafts whose cost is known; negative if there are none.
  double reach() const;
  void record(double drafts, double seconds);

 private:
  struct Cost {
    // The first runs of a shape are slow, and noise only ever adds, so the least of a few counts.
    std::array<double, 3> recent{};
    int64_t samples = 0;
    int64_t last_used = 0;

    double least() const;
  };

  bool trusted(const Cost& cost) const;

  std::map<double, Cost> costs_;
  int64_t cycles_ = 0;
};

}  // namespace draftline
