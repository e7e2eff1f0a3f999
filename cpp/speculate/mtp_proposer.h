#pragma once

#include "model/mtp_head.h"
#include "runner/runner.h"
#include "speculate/proposer.h"

namespace draftline {

// Drafts with a multi-token prediction head, one small pass for each draft. The host knows every
// position in advance and each draft stays on the device, so the whole chain is unrolled into the
// verifying CUDA graph.
//
// All its state is in each Sequence's draft cache. Entry p there depends only on the tokens up to
// p, so the cache is rewound and shared just as the target's is.
class MtpProposer final : public Proposer, private GraphDrafter {
 public:
  // Attaches itself to the target's runner. With `always_shortlist` it uses the head's shortlist
  // whatever the text; otherwise only where that covers the latest tokens.
  MtpProposer(Runner& runner, Loaded<MtpHead> head, bool always_shortlist);

  static constexpr int kMaxChain = 15;
  static size_t cache_bytes(const MtpHead& head, const ModelShape& target, int length) {
    return head.shape().draft_bytes(length, kLookahead, target.needs_checkpoints());
  }

  DraftSource source() const override { return DraftSource::Model; }
  int max_drafts(bool adaptive) const override { return adaptive ? kAdaptiveChain : kMaxChain; }
  bool in_graph() const override { return true; }
  size_t state_bytes(int length) const override {
    return cache_bytes(head_, runner_.shape(), length);
  }
  DraftOffer offer(ProposerState&, const DraftQuery& query) override {
    // Reading confidences before verifying would split the step's CUDA graph.
    return {.drafts = query.limit, .has_confidence = !backend_.captures_graphs()};
  }
  void propose_on_device(std::span<DraftJob> jobs, const ProposeOptions& options) override;

 private:
  static constexpr int kAdaptiveChain = 7;
  static constexpr int kLookahead = kMaxDrafts + 1;  // it observes other proposers' rows too

  // The nth draft of every request that gets any.
  struct ChainStep {
    MtpRows rows;
    const SamplingRow* sampling_rows;
  };
  struct Chain {
    std::vector<ChainStep> steps;
    int32_t* tokens;
    bool shortlisted;
    DraftSequences sequences;  // of one draft each
  };

  const StateLayout& cache_layout() const override { return head_.shape(); }
  int lookahead() const override { return kLookahead; }
  const AuxHidden& aux_hidden() const override { return head_.aux_hidden(); }
  std::function<void()> stage_drafts(std::span<const Request> requests, int32_t* tokens,
                                     int longest) override;
  std::function<void()> stage_observe(std::span<const Chunk> chunks, const int32_t* tokens,
                                      const ForwardBatch& batch) override;
  void before_pass(std::span<const Chunk> chunks) override;
  void after_pass(std::span<const Chunk> chunks) override;

  float* hidden_row(int index) const;
  bool suits_shortlist(const Request& request) const;
  ForwardBatch stage_rows(std::span<const Request* const> requests, int step);
  Chain stage_chain(std::span<const Request> requests, int32_t* tokens);
  int logit_columns(const Chain& chain) const;
  void run(const Chain& chain, const ChainStep& step) const;
  void draft_to_host(DraftJob& job, const ProposeOptions& options);

  Runner& runner_;
  Backend& backend_;
  Loaded<MtpHead> loaded_;
  const MtpHead& head_;
  bool always_shortlist_;
};

}  // namespace draftline
