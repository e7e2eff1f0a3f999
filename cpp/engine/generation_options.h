// The options of one request, and their validation.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/constraint.h"
#include "runner/request.h"
#include "speculate/past_replies.h"

namespace draftline {

struct GenerationOptions {
  int max_tokens = 256;
  Sampling sampling;
  std::vector<int32_t> end_tokens;
  std::optional<int> alternatives;  // if set, logprobs are kept, with this many top tokens'
  bool trace = false;
  std::string scope;  // cached prefixes and past replies are shared only under an equal scope
  std::shared_ptr<Constraint> constraint;
  std::map<int32_t, float> logit_bias;  // by token; minus infinity bans it
  std::vector<int32_t> prediction;      // what the reply is expected to say, for lookup to draft
  // If set, the raw logprobs of the prompt's tokens are kept too, from position `first_scored` on.
  std::optional<int> prompt_alternatives;
  int first_scored = 1;
  LogprobsMode logprobs_mode = LogprobsMode::Penalized;
  std::shared_ptr<PastReplies> past_replies;  // for lookup to search, and for the reply to join
};

// Throws unless the request can be served within `context` tokens.
void check_request(std::span<const int32_t> prompt, const GenerationOptions& options, int context,
                   int vocabulary);

}  // namespace draftline
