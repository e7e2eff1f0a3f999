// What one sequence brings to a speculative step, and what it gets back.
#pragma once

#include <algorithm>
#include <vector>

#include "cache/sequence.h"

namespace draftline {

// The distribution that a reply's logprobs describe.
enum class LogprobsMode {
  Raw,        // the model's own
  Penalized,  // after the logit bias, penalties and mask
  Sampled,    // after the temperature and filters too, unless decoding is greedy
};

// The first `count` entries of a row, less those that no token fills.
inline std::vector<Logprob> used_entries(const Logprobs& row, int count) {
  std::vector<Logprob> entries(row.entries, row.entries + count);
  std::erase_if(entries, [](const Logprob& entry) { return entry.token == kNoToken; });
  return entries;
}

// The sequence's last token is the anchor: chosen, but not yet run. All before it are computed.
struct Request {
  Sequence* sequence;
  Sampling sampling;
  std::vector<int32_t> drafts;  // to verify after the anchor
  // How many the runner's GraphDrafter is to make. If there are `drafts` too, they are as many and
  // replace the drafter's, which ran only to keep the shape of a padded batch.
  int graph_drafts = 0;
  int prompt_length = 0;  // penalties count the tokens from here on as the reply
  int logprob_count = 0;  // to report with each token: its own, then the likeliest tokens'
  LogprobsMode logprobs_mode = LogprobsMode::Penalized;
  std::span<const TokenBias> bias;  // in device memory
  std::span<const uint32_t> masks;  // on the host: a token mask for each of its leading rows

  int draft_count() const { return std::max(graph_drafts, static_cast<int>(drafts.size())); }
  int rows() const { return 1 + draft_count(); }

  // Samples the token at `position` into `slot`. Penalties see the computed tokens, and then
  // `recent_length` more at the device address `recent`.
  SamplingRow sampling_row(int position, int slot, const int32_t* recent, int recent_length) const {
    SamplingRow row{.sampling = sampling, .position = position, .slot = slot};
    row.bias = bias.data();
    row.bias_length = static_cast<int32_t>(bias.size());
    if (!sampling.penalizes()) return row;
    const std::span<const TokenCount> history = sequence->history(prompt_length);
    row.history = history.data();
    row.history_length = static_cast<int32_t>(history.size());
    row.recent = recent;
    row.recent_length = recent_length;
    row.reply_start = prompt_length - sequence->computed();
    return row;
  }
};

struct VerifyResult {
  std::vector<int32_t> drafts;
  // The accepted drafts, then the target's own next token, which is kNoToken if the logits of its
  // row were not finite or no token was allowed.
  std::vector<int32_t> tokens;
  std::vector<std::vector<Logprob>> logprobs;  // for each of the tokens, if any were asked for
  double draft_seconds = 0;  // the GraphDrafter's time for the whole batch, by the device's clock

  int accepted() const { return static_cast<int>(tokens.size()) - 1; }
  // Discards the drafts after the first `count`, which were padding, and what came of them.
  void truncate(size_t count) {
    drafts.resize(count);
    tokens.resize(std::min(tokens.size(), count + 1));
  }
};

}  // namespace draftline
