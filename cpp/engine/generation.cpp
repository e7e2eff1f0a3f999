#include "engine/generation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <utility>

namespace draftline {
namespace {

void require(bool holds, const char* name, const char* rule, double value) {
  if (!holds || !std::isfinite(value))
    fail(Fault::Argument, name, " must be ", rule, ", not ", value);
}

void check(const GenerationOptions& options) {
  const Sampling& s = options.sampling;
  require(options.max_tokens >= 0, "max_tokens", "at least 0", options.max_tokens);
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
  const int alternatives = options.alternatives.value_or(0);
  if (alternatives < 0 || alternatives > kMaxTopLogprobs) {
    fail(Fault::Argument, "logprobs must be from 0 to ", kMaxTopLogprobs, ", not ", alternatives);
  }
}

}  // namespace

Generation::Generation(std::span<const int32_t> prompt, GenerationOptions options, int context,
                       int vocabulary)
    : prompt_(prompt.begin(), prompt.end()), options_(std::move(options)) {
  check(options_);
  if (prompt.empty()) fail(Fault::Argument, "the prompt is empty");
  if (std::ssize(prompt) >= context) {
    fail(Fault::Context, "a prompt of ", prompt.size(),
         " tokens leaves no room for a reply in a context of ", context);
  }
  check_ids(prompt, vocabulary, "token id");
  remaining_ = std::min(options_.max_tokens, context - static_cast<int>(prompt.size()));
}

Generation::Generation(const std::shared_ptr<Session>& session, std::span<const int32_t> prompt,
                       GenerationOptions options)
    : Generation(prompt, std::move(options), session->context(), session->vocabulary()) {
  start(session);
}

void Generation::start(std::shared_ptr<Session> session, int shared) {
  session_ = std::move(session);
  stats_.reused_tokens = session_->adopt(prompt_, shared);
}

Request Generation::request() const {
  return {.sequence = &session_->sequence(),
          .sampling = options_.sampling,
          .prompt_length = static_cast<int>(prompt_.size()),
          .logprob_count = options_.alternatives.value_or(-1) + 1};
}

void Generation::commit(VerifyResult result, DraftSource source, StepSeconds seconds) {
  const int position = session_->sequence().length();
  std::vector<int32_t> drafts = std::move(result.drafts);
  if (session_->commit() == Commit::Replay && !drafts.empty()) {
    result = replay(result.tokens);
  } else {
    append(result.tokens);
  }
  last_accepted_ = result.accepted();
  std::vector<int32_t>& tokens = result.tokens;
  if (tokens.back() == kNoToken) {
    tokens.pop_back();
    session_->sequence().evict();  // no later request is to inherit pages that hold a NaN
    finish_ = Finish::NotFinite;
  }
  last_tokens_ = static_cast<int>(tokens.size());
  if (drafts.empty()) source = DraftSource::None;
  count({position, source, std::move(drafts), last_accepted_, seconds});
  // Plain decoding would not have run the rows after an end token, so their faults do not count.
  const auto end = std::ranges::find_first_of(tokens, options_.end_tokens);
  if (end != tokens.end()) stop(static_cast<int>(tokens.end() - end) - 1);
  remaining_ -= last_tokens_;
  if (finish_ == Finish::Running && remaining_ == 0) finish_ = Finish::Length;
  std::copy_n(tokens.begin(), last_tokens_, std::back_inserter(new_tokens_));
  if (options_.alternatives) {
    const auto first = result.logprobs.begin();
    std::move(first, first + last_tokens_, std::back_inserter(new_logprobs_));
  }
}

// The anchor and all tokens but the last have been run; the last is the next anchor.
void Generation::append(std::span<const int32_t> tokens) {
  if (tokens.back() == kNoToken) tokens = tokens.first(tokens.size() - 1);
  session_->sequence().append(tokens);
  session_->sequence().commit(static_cast<int>(tokens.size()));
}

// Decodes one token at a time. The verifying pass only says how far to go.
VerifyResult Generation::replay(const std::vector<int32_t>& verified) {
  const std::array plain{request()};
  VerifyResult replayed;
  for (const int32_t expected : verified) {
    VerifyResult next = std::move(session_->engine()->runner().verify(plain).front());
    append(next.tokens);
    replayed.tokens.push_back(next.tokens.front());
    std::ranges::move(next.logprobs, std::back_inserter(replayed.logprobs));
    if (next.tokens.front() != expected) break;
  }
  return replayed;
}

void Generation::stop(int surplus) {
  require(surplus >= 0 && surplus <= last_tokens_, "surplus", "within the latest pass", surplus);
  if (session_) session_->rewind(static_cast<int>(session_->tokens().size()) - surplus);
  last_tokens_ -= surplus;
  while (last_accepted_ > last_tokens_) --stats_.accepted[--last_accepted_];
  if (!trace_.empty()) trace_.back().accepted = last_accepted_;
  finish_ = Finish::Stop;
}

void Generation::count(TracedStep step) {
  const int drafted = static_cast<int>(step.drafts.size());
  ++stats_.passes;
  stats_.lookup_passes += step.source == DraftSource::Ngram ? 1 : 0;
  stats_.draft_seconds += step.seconds.drafting;
  stats_.verify_seconds += step.seconds.verifying;
  const size_t positions = std::max<size_t>(stats_.drafted.size(), drafted);
  stats_.drafted.resize(positions);
  stats_.accepted.resize(positions);
  for (int j = 0; j < drafted; ++j) {
    ++stats_.drafted[j];
    stats_.accepted[j] += j < step.accepted ? 1 : 0;
  }
  if (options_.trace) trace_.push_back(std::move(step));
}

}  // namespace draftline
