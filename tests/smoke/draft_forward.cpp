// The drafter's life: load, allocate its cache, prefill it from the target, and run a block.
#include <algorithm>

#include "reference.h"
#include "smoke.h"

namespace draftline::smoke {
namespace {

void check_drafts(const Models& models) {
  Session session(models.engine, {.source = DraftSource::Model});
  // Within the window, with the block across a page's edge, and after the ring has wrapped.
  for (const int length : {5, 60, 61, 200, 330}) {
    session.append(random_tokens(length - session.sequence().length(), length));
    const int32_t anchor = length % kVocabulary;
    const Proposal proposal = session.propose(anchor);
    expect(proposal.tokens.size() == kBlockSize - 1, "the block size was misread");
    const double error = models.compare(
        proposal.logits, draft_logits(models.target, models.drafter, session.tokens(), anchor));
    for (int j = 0; j < kBlockSize - 1; ++j) {
      const auto row = proposal.logits.begin() + j * kVocabulary;
      const auto best = std::max_element(row, row + kVocabulary) - row;
      expect(proposal.tokens.at(j) == best, "draft ", j, " is not its row's best token");
    }
    passed("after ", length, " tokens, draft logits are within ", error, " of their spread");
  }

  expect(session.draft_cache_bytes() > 0, "the draft cache is empty");
  session.reset();
  expect(session.draft_cache_bytes() == 0, "a reset does not free the draft cache");
}

}  // namespace

void check(const DeviceOptions& device) {
  using enum Family;
  check_drafts(Models(device));
  passed("a Qwen3 target");
  check_drafts(Models(device, Head::None, {}, Gemma4, Qwen3));
  passed("a Gemma 4 target");
  check_drafts(Models(device, Head::None, {}, Gemma4, Gemma4));
  passed("a Gemma 4 target, and Gemma 4 layers in the drafter");
}

}  // namespace draftline::smoke
