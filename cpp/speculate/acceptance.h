#pragma once

#include <array>
#include <span>
#include <vector>

#include "model/draft_model.h"

namespace draftline {

// For each draft of a request, the chance that it and all before it are accepted.
using Survival = std::vector<double>;

// How often something held, of the times that it was tried. Old trials count for less.
struct Tally {
  double tried = 0;
  double held = 0;

  // As if `weight` more trials had come out at `prior`.
  double chance(double prior, double weight) const {
    return (held + weight * prior) / (tried + weight);
  }
  void add(double outcome, double weight = 1) { tried += weight, held += weight * outcome; }
  void fade(double factor) { tried *= factor, held *= factor; }
};

// How often each draft position was accepted, when all before it were.
class Acceptance {
 public:
  // From these counts alone.
  std::vector<double> chances(int drafts) const;
  // For one request, which is taken to be like the `usual` chances until it shows otherwise.
  Survival survival(std::span<const double> usual) const;

  void record(int drafted, int accepted, double weight = 1);
  // What was only expected of a draft that was not put to the test.
  void presume(int position, double chance);
  void fade(double factor);

 private:
  std::array<Tally, kMaxDrafts> positions_;
};

// Turns the confidence that a drafter claims into the chance that it has been seen to mean.
class Calibration {
 public:
  double chance(float confidence) const;
  // Of a draft whose confidence is not known yet.
  double usual_chance() const;

  // `confidence` has each verified draft's.
  void record(std::span<const float> confidence, int accepted);

 private:
  static constexpr int kBins = 10;
  static int bin_of(float confidence);

  std::array<Tally, kBins> bins_;
};

}  // namespace draftline
