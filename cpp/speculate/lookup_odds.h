#pragma once

#include <array>
#include <span>

#include "speculate/draft_length.h"
#include "speculate/ngram.h"

namespace draftline {

// What n-gram matches of each length are worth, alone and against a drafter.
class LookupOdds {
 public:
  Survival survival(const Match& match) const;
  // Holds a match against the tokens that came, so it need not have been verified to be judged.
  void observe(const Match& match, std::span<const int32_t> tokens);

  // How many of the match's drafts a lone request should verify without asking its drafter. 0 if
  // the drafter has done better where matches were about as long, or is yet to show that.
  int choose(const Match& match) const;
  // Any cycle of such a request. `looked_up` says that its drafts were the match's.
  void record(const Match& match, bool looked_up, int drafted, int accepted, CycleSeconds seconds);

 private:
  // The drafter's recent cycles, in sums.
  struct Yield {
    double cycles = 0;
    double tokens = 0;
    double seconds = 0;

    void fade(double factor) { cycles *= factor, tokens *= factor, seconds *= factor; }
    void add(const Yield& other) {
      cycles += other.cycles, tokens += other.tokens, seconds += other.seconds;
    }
  };

  static constexpr int kClasses = 10;
  static int class_of(int length);

  std::array<Tally, kClasses> next_token_;  // whether a match went on for one more
  std::array<Yield, kClasses> drafter_;
  Yield overall_;  // with the lookups
  CycleCosts verifying_;
  CycleCosts drafting_;
};

}  // namespace draftline
