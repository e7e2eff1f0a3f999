#pragma once

#include "runner/runner.h"
#include "speculate/proposer.h"

namespace draftline {

// How the vocabularies of a target and a draft model correspond.
struct TokenMap {
  std::vector<int32_t> to_drafter;  // for each of the target's tokens, the same or a stand-in
  std::vector<int32_t> to_target;   // for each of the drafter's, the same or -1
};

// Drafts with a smaller language model, one forward pass for each draft. The model has a Runner of
// its own on the target's back end, and a Sequence of its own for each session.
class ModelProposer final : public Proposer {
 public:
  ModelProposer(Backend& backend, Loaded<Target> model, TokenMap map, int target_vocabulary);

  DraftSource source() const override { return DraftSource::Model; }
  size_t state_bytes(int length) const override { return runner_.shape().target_bytes(length, 0); }
  std::unique_ptr<ProposerState> new_state(int context) override;
  DraftOffer offer(ProposerState&, const DraftQuery& query) override {
    return {.drafts = query.limit, .has_confidence = true};
  }
  void observe(std::span<const DraftJob> jobs, RowKind kind, bool padded) override;
  void propose_on_device(std::span<DraftJob> jobs, const ProposeOptions& options) override;

 private:
  struct State;

  bool recurrent() const { return !runner_.shape().recurrent_layouts.empty(); }
  bool prefill_chunk(std::span<const Request> requests, RowKind kind, bool padded);
  std::vector<Logprob> next_tokens(std::vector<Request> requests, bool padded);

  Runner runner_;
  std::vector<int32_t> to_drafter_;
  Buffer<uint32_t> allowed_;    // a bit for each token that the target has; null if it has all
  Buffer<int32_t> target_ids_;  // for each of its tokens; null if the ids are the same
};

}  // namespace draftline
