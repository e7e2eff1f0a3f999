#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/generation.h"

namespace draftline {

// The body of the only decode loop. Plain decoding is a draft of length zero, and a solo reply is a
// batch of one.
class Stepper {
 public:
  // With `padded`, filler rows round each pass up to one of a few shapes, so that a device which
  // records passes can replay them as requests come and go. No row affects another's bits.
  Stepper(std::shared_ptr<Engine> engine, DraftPolicy& policy, bool padded);

  // Prefills one chunk of the prompts that need it, then drafts and verifies once for all that
  // don't. There are up to kMaxLogitRows generations, all running, whose sessions draft alike.
  void step(std::span<Generation* const> generations);

 private:
  using Batch = std::span<Generation* const>;
  struct Plan;

  void prefill(Batch generations);
  void decode(Batch batch);
  Plan plan(Batch batch);
  std::vector<Request> ask(Batch batch, const Plan& plan) const;
  double draft_ahead(Batch batch, const Plan& plan, std::span<Request> requests);
  void pad(Batch batch, const Plan& plan, std::vector<Request>& requests);
  void learn(Batch batch, const Plan& plan, std::span<const Verdict> verdicts,
             CycleSeconds seconds);

  std::shared_ptr<Engine> engine_;
  DraftPolicy& policy_;
  bool padded_;
};

}  // namespace draftline
