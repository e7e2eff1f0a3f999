#pragma once

#include <array>
#include <cstdint>

#include "models/model.h"

namespace draftline {

// What a cycle with each number of drafts takes, in seconds, as lately measured.
class CycleCosts {
 public:
  // An unknown cost is guessed on the low side, so that a length which might win gets measured.
  double of(int drafts) const;
  void record(int drafts, double seconds);

 private:
  struct Cost {
    // The first runs of a shape are slow, and noise only ever adds, so the least of a few counts.
    std::array<double, 3> recent{};
    int samples = 0;
    int64_t last_used = 0;

    double least() const;
  };

  bool trusted(const Cost& cost) const;

  std::array<Cost, kMaxDrafts + 1> costs_;
  int64_t cycles_ = 0;
};

}  // namespace draftline
