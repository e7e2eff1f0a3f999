#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace draftline {

// How two vocabularies correspond.
struct TokenMap {
  std::vector<int32_t> to_drafter;  // for each of the target's tokens, the same or a stand-in
  std::vector<int32_t> to_target;   // for each of the drafter's, the same or -1
};

// A session's text as a drafting model sees it, token for token, and then its latest drafts.
struct Follower {
  Sequence sequence;
  int agreed = 0;  // so many tokens are known to be the session's; rewinding that must lower this
};

// An ordinary model that drafts for another, with a pass for each draft. It runs on the target's
// back end, so the target's engine must be locked.
class ModelDrafter {
 public:
  struct Job {
    Follower* follower;
    std::span<const int32_t> text;  // in the target's ids, up to the anchor
    int drafts = 0;
    Sampling sampling;
    int prompt_length = 0;
  };
  // Whether to draft on, after drafts with these confidences.
  using Persist = std::function<bool(std::span<const float>)>;

  ModelDrafter(const std::shared_ptr<Backend>& backend, const std::string& path, TokenMap map,
               int target_vocabulary);

  const ModelShape& shape() const { return engine_.shape(); }
  std::unique_ptr<Follower> new_follower(int context);

  // Reads one chunk of the jobs' texts. With `padded`, passes have one of a few shapes, as in a
  // Stepper.
  void read_prompts(std::span<const Job> jobs, bool padded);
  // Reads them up to what the first draft's pass can take.
  void catch_up(std::span<const Job> jobs, bool padded);
  // Each job's drafts in the target's ids, with their confidences and no logits.
  std::vector<Proposal> draft(std::span<const Job> jobs, bool padded, const Persist& persist = {});

 private:
  void follow(const Job& job) const;
  bool read_chunk(std::span<const Job> jobs, bool padded, Rows kind);
  void prefill(std::span<const Job> jobs, bool padded);
  std::vector<Guess> guess(std::span<const Job> jobs, bool padded);
  bool recurrent() const { return !engine_.shape().recurrent_layouts.empty(); }

  Engine engine_;
  std::vector<int32_t> to_drafter_;
  Buffer<uint32_t> allowed_;  // unless it may draft every token
  Buffer<int32_t> ids_;       // unless its ids are the target's
};

}  // namespace draftline
