#include "speculate/lookup_proposer.h"

#include <algorithm>

namespace draftline {

struct LookupProposer::State final : ProposerState {
  void rewind(int length) override { index.rewind(length); }
  void reset() override { index = {}; }

  NgramIndex index;             // of the session's text
  std::vector<int32_t> drafts;  // behind the latest offer
};

std::unique_ptr<ProposerState> LookupProposer::new_state(int /*context*/) {
  return std::make_unique<State>();
}

DraftOffer LookupProposer::offer(ProposerState& state, const DraftQuery& query) {
  auto& own = static_cast<State&>(state);
  const std::span<const int32_t> text = query.text;
  const int forced = std::min(static_cast<int>(query.forced.size()), query.limit);
  own.drafts.assign(query.forced.begin(), query.forced.begin() + forced);

  std::vector<int32_t> suffix(text.end() - std::min<int64_t>(std::ssize(text), kLongestMatch),
                              text.end());
  suffix.insert(suffix.end(), own.drafts.begin(), own.drafts.end());
  Match best;
  bool in_text = false;
  if (query.prediction) best = query.prediction->find(suffix);
  if (!hints_only_) {
    const Match earlier = own.index.find(text, suffix);
    const Match past = query.past_replies ? query.past_replies->find(suffix) : Match{};
    in_text = earlier.length > best.length && earlier.length >= past.length;
    best = std::ranges::max({best, earlier, past}, {}, &Match::length);
  }

  const size_t copied = best.rest.size();
  for (size_t i = 0; best.length > 0 && std::ssize(own.drafts) < query.limit; ++i) {
    if (i >= copied && !in_text) break;
    // A copy that reaches the end of the session's text goes on through its own output.
    const int32_t token = i < copied ? best.rest[i] : own.drafts[i - copied];
    if (token == Corpus::kSeparator) break;
    own.drafts.push_back(token);
  }
  return {.drafts = static_cast<int>(own.drafts.size()),
          .match_length = best.length,
          .matched = std::span(own.drafts).subspan(forced),
          .forced = forced};
}

void LookupProposer::propose_on_host(std::span<DraftJob> jobs) {
  for (DraftJob& job : jobs) {
    const std::vector<int32_t>& drafts = static_cast<State&>(*job.state).drafts;
    job.request->drafts.assign(drafts.begin(), drafts.begin() + job.count);
  }
}

}  // namespace draftline
