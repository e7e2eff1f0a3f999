#pragma once

#include "speculate/proposer.h"

namespace draftline {

// Drafts text that is already at hand: first the tokens that a grammar forces, and then what
// followed the longest match of the text's suffix ("prompt lookup"). It searches the request's
// prediction, the session's own text and past replies, and a tie goes to the first of these.
class LookupProposer final : public Proposer {
 public:
  // With `hints_only`, it drafts only forced tokens and from the prediction.
  explicit LookupProposer(bool hints_only = false) : hints_only_(hints_only) {}

  DraftSource source() const override { return DraftSource::Ngram; }
  int max_drafts(bool) const override { return kMaxDrafts; }
  std::unique_ptr<ProposerState> new_state(int context) override;
  DraftOffer offer(ProposerState& state, const DraftQuery& query) override;
  void propose_on_host(std::span<DraftJob> jobs) override;

 private:
  struct State;

  bool hints_only_;
};

}  // namespace draftline
