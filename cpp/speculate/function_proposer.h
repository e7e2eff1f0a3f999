// Drafts with a function of the user's.
#pragma once

#include <utility>

#include "speculate/proposer.h"

namespace draftline {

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
