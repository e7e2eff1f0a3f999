#pragma once

#include "runner/runner.h"
#include "speculate/proposer.h"

namespace draftline {

// Drafts with a block drafter (DFlash and its variants), which predicts a whole block of tokens in
// one forward pass over the anchor and mask tokens. Its KV cache is part of each Sequence, so it
// needs no ProposerState of its own.
class BlockProposer final : public Proposer, private GraphDrafter {
 public:
  // Attaches itself to the target's runner.
  BlockProposer(Runner& runner, Loaded<DraftModel> drafter);

  static size_t cache_bytes(const DraftModel& drafter, const ModelShape& target, int length) {
    return drafter.shape().draft_bytes(length, lookahead_of(drafter), target.needs_checkpoints());
  }

  DraftSource source() const override { return DraftSource::Model; }
  int max_drafts(bool) const override { return model_.max_drafts(); }
  bool in_graph() const override { return true; }
  size_t state_bytes(int length) const override {
    return cache_bytes(model_, runner_.shape(), length);
  }
  DraftOffer offer(ProposerState&, const DraftQuery& query) override;
  void propose_on_device(std::span<DraftJob> jobs, const ProposeOptions& options) override;

 private:
  const StateLayout& cache_layout() const override { return model_.shape(); }
  static int lookahead_of(const DraftModel& drafter);
  int lookahead() const override { return lookahead_of(model_); }
  const AuxHidden& aux_hidden() const override { return model_.aux_hidden(); }
  std::function<void()> stage_drafts(std::span<const Request> requests, int32_t* tokens,
                                     int longest) override;
  std::function<void()> stage_observe(std::span<const Chunk>, const int32_t*,
                                      const ForwardBatch& batch) override {
    return [this, batch] { model_.extend_cache(backend_, batch); };
  }

  DraftPass stage(std::span<const Request> requests, const std::vector<int32_t>& anchors,
                  int32_t* tokens, int longest);
  void draft_to_host(DraftJob& job, std::vector<float>* logits);

  Runner& runner_;
  Backend& backend_;
  Loaded<DraftModel> loaded_;
  const DraftModel& model_;
};

}  // namespace draftline
