#pragma once

#include <array>
#include <cstdint>

#include "models/model.h"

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
  struct Cost {
    // The first runs of a shape are slow, and noise only ever adds, so the least of a few counts.
    std::array<double, 3> recent{};
    int samples = 0;
    int64_t last_used = 0;

    double least() const;
  };

  bool trusted(const Cost& cost) const;
  double cost_of(int drafts) const;

  std::array<Cost, kMaxDrafts + 1> costs_;
  std::array<double, kMaxDrafts> reached_{};   // how often all earlier drafts were accepted
  std::array<double, kMaxDrafts> accepted_{};  // and this one too
  int64_t cycles_ = 0;
};

}  // namespace draftline
