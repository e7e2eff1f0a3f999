#include "engine/generation_options.h"

#include <cmath>

namespace draftline {
namespace {

void require(bool holds, const char* name, const char* rule, double value) {
  if (!holds || !std::isfinite(value))
    fail(Fault::Argument, name, " must be ", rule, ", not ", value);
}

void check_sampling(const Sampling& s) {
  require(s.temperature >= 0, "temperature", "finite and at least 0", s.temperature);
  require(s.top_k >= 0, "top_k", "at least 0", s.top_k);
  require(s.top_p > 0 && s.top_p <= 1, "top_p", "above 0 and at most 1", s.top_p);
  require(s.min_p >= 0 && s.min_p <= 1, "min_p", "from 0 to 1", s.min_p);
  require(s.repetition_penalty > 0, "repetition_penalty", "finite and above 0",
          s.repetition_penalty);
  require(std::abs(s.presence_penalty) <= 2, "presence_penalty", "from -2 to 2",
          s.presence_penalty);
  require(std::abs(s.frequency_penalty) <= 2, "frequency_penalty", "from -2 to 2",
          s.frequency_penalty);
}

void check_alternatives(const char* name, std::optional<int> count) {
  if (count && (*count < 0 || *count > kMaxTopLogprobs)) {
    fail(Fault::Argument, name, " must be from 0 to ", kMaxTopLogprobs, ", not ", *count);
  }
}

}  // namespace

void check_request(std::span<const int32_t> prompt, const GenerationOptions& options, int context,
                   int vocabulary) {
  require(options.max_tokens >= 0, "max_tokens", "at least 0", options.max_tokens);
  check_sampling(options.sampling);
  check_alternatives("logprobs", options.alternatives);
  check_alternatives("prompt_logprobs", options.prompt_alternatives);
  for (const auto& [token, bias] : options.logit_bias) {
    check_ids({&token, 1}, vocabulary, "logit_bias's token id");
    if (bias != -HUGE_VALF)
      require(std::isfinite(bias), "a logit_bias", "finite or minus infinity", bias);
  }
  check_ids(options.prediction, vocabulary, "the prediction's token id");

  if (prompt.empty()) fail(Fault::Argument, "the prompt is empty");
  const bool only_scored = options.max_tokens == 0 && options.prompt_alternatives;
  if (only_scored && std::ssize(prompt) > context) {
    fail(Fault::Context, "a prompt of ", prompt.size(), " tokens does not fit a context of ",
         context);
  }
  if (!only_scored && std::ssize(prompt) >= context) {
    fail(Fault::Context, "a prompt of ", prompt.size(),
         " tokens leaves no room for a reply in a context of ", context);
  }
  check_ids(prompt, vocabulary, "token id");
  require(options.first_scored >= 1 && options.first_scored <= std::ssize(prompt), "first_scored",
          "from 1 to the prompt's length", options.first_scored);
}

}  // namespace draftline
