// The proposers that need no device: n-gram lookup, and a function of the user's.
#pragma once

#include <utility>

#include "speculate/ngram.h"
#include "speculate/proposer.h"

namespace draftline {

// Drafts what followed an earlier occurrence of the text's suffix ("prompt lookup").
class NgramProposer final : public Proposer {
 public:
  DraftSource source() const override { return DraftSource::Ngram; }
  std::unique_ptr<ProposerState> new_state(int) override { return std::make_unique<State>(); }

  DraftOffer offer(ProposerState& state, std::span<const int32_t> text, int limit, int) override {
    auto& own = static_cast<State&>(state);
    own.match = own.index.find(text, limit);
    return {.drafts = static_cast<int>(own.match.drafts.size()),
            .match_length = own.match.length,
            .matched = own.match.drafts};
  }

  void propose_on_host(std::span<DraftJob> jobs) override {
    for (DraftJob& job : jobs) {
      const std::vector<int32_t>& drafts = static_cast<State&>(*job.state).match.drafts;
      job.request->drafts.assign(drafts.begin(), drafts.begin() + job.count);
    }
  }

 private:
  struct State final : ProposerState {
    void rewind(int length) override { index.rewind(length); }
    void reset() override { index = {}; }

    NgramIndex index;
    Match match;  // behind the latest offer
  };
};

using DraftFunction = std::function<std::vector<int32_t>(const std::vector<int32_t>& tokens)>;

// A Python function takes the GIL when it is called, copied or destroyed, so none of these may
// happen while the engine is locked.
class FunctionProposer final : public Proposer {
 public:
  FunctionProposer(DraftFunction function, int vocabulary)
      : function_(std::move(function)), vocabulary_(vocabulary) {}

  DraftSource source() const override { return DraftSource::Function; }

  void propose_on_host(std::span<DraftJob> jobs) override {
    for (DraftJob& job : jobs) {
      std::vector<int32_t> drafts = function_({job.text.begin(), job.text.end()});
      drafts.resize(std::min<size_t>(drafts.size(), job.count));
      check_ids(drafts, vocabulary_, "the drafter's token id");
      job.request->drafts = std::move(drafts);
    }
  }

 private:
  DraftFunction function_;
  int vocabulary_;
};

}  // namespace draftline
