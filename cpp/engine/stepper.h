#pragma once

#include <memory>
#include <optional>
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
  Stepper(std::shared_ptr<Engine> engine, BatchDraftLength& draft_length, bool padded);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  ~Stepper();

  // Prefills one chunk of the prompts that need it, then drafts and verifies once for all that
  // don't. There are up to kMaxLogitRows generations, all running, whose sessions draft alike.
  void step(std::span<Generation* const> generations);

 private:
  void prefill(std::span<Generation* const> generations);
  void decode(std::span<Generation* const> batch);
  int draft_and_cut(Request& request, DraftCut& cut);
  int most_drafts(std::span<Generation* const> batch, int size) const;
  void pad(std::vector<Request>& requests, int size, int drafts);
  Sequence& filler(int length, Sequence& like);

  std::shared_ptr<Engine> engine_;
  BatchDraftLength& draft_length_;
  bool padded_;
  std::optional<Sequence> filler_;
};

}  // namespace draftline
