#include "engine/generation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <utility>

namespace draftline {
namespace {

// A prediction or a past reply is stored after this much of its prompt, so that its first tokens
// can be matched too.
constexpr size_t kLeadIn = 16;

size_t lead_in_start(std::span<const int32_t> prompt) {
  return prompt.size() - std::min(prompt.size(), kLeadIn);
}

}  // namespace

// The logit bias in device memory, which is allocated and freed under the engine's lock.
class Generation::DeviceBias {
 public:
  DeviceBias(std::shared_ptr<Engine> engine, const std::map<int32_t, float>& by_token)
      : engine_(std::move(engine)), size_(by_token.size()) {
    std::vector<TokenBias> list;
    list.reserve(size_);
    for (const auto& [token, bias] : by_token) list.push_back({token, bias});
    const std::scoped_lock lock(engine_->mutex());
    list_ = Buffer<TokenBias>(engine_->runner().backend(), list);
  }
  DeviceBias(const DeviceBias&) = delete;
  DeviceBias& operator=(const DeviceBias&) = delete;
  ~DeviceBias() {
    const std::scoped_lock lock(engine_->mutex());
    list_ = {};
  }

  std::span<const TokenBias> list() const { return {list_.data(), size_}; }

 private:
  std::shared_ptr<Engine> engine_;
  size_t size_;
  Buffer<TokenBias> list_;
};

Generation::Generation(std::span<const int32_t> prompt, GenerationOptions options, int context,
                       int vocabulary)
    : prompt_(prompt.begin(), prompt.end()), options_(std::move(options)) {
  check_request(prompt, options_, context, vocabulary);
  const int length = static_cast<int>(prompt.size());
  remaining_ = std::min(options_.max_tokens, context - length);
  next_scored_ = options_.prompt_alternatives ? options_.first_scored : length;
  if (options_.constraint) constraint_.emplace(std::move(options_.constraint), vocabulary);
  if (std::vector<int32_t> text = std::move(options_.prediction); !text.empty()) {
    const auto lead_in = prompt.subspan(lead_in_start(prompt));
    text.insert(text.begin(), lead_in.begin(), lead_in.end());
    prediction_.emplace().add(text);
  }
}

Generation::Generation(const std::shared_ptr<Session>& session, std::span<const int32_t> prompt,
                       GenerationOptions options)
    : Generation(prompt, std::move(options), session->context(), session->vocabulary()) {
  start(session);
}

void Generation::start(std::shared_ptr<Session> session) {
  session_ = std::move(session);
  stats_.reused_tokens = session_->adopt(prompt_, options_.end_tokens);
}

int Generation::prefilled() const {
  const int length = static_cast<int>(prompt_.size());
  if (finish_ != Finish::Running) return length;
  return session_ ? std::min(session_->sequence().computed(), length) : 0;
}

void Generation::prepare() {
  if (scoring() && session_->sequence().computed() > reusable()) {
    session_->rewind(reusable());
    session_->append(std::span(prompt_).subspan(reusable()));
    stats_.reused_tokens = std::min(stats_.reused_tokens, session_->sequence().computed());
  }
  if (!bias_ && !options_.logit_bias.empty()) {
    bias_ = std::make_shared<DeviceBias>(session_->engine(), options_.logit_bias);
  }
  if (constraint_) constraint_->catch_up();
}

void Generation::add_prompt_logprobs(std::span<const Logprobs> rows) {
  for (const Logprobs& row : rows) {
    if (std::isnan(row.entries[0].logprob)) return end_not_finite();
    prompt_logprobs_.push_back(used_entries(row, prompt_logprob_count()));
    ++next_scored_;
  }
}

DraftQuery Generation::draft_query() {
  return {.text = session_->tokens(),
          .limit = remaining_ - 1,
          .forced = constraint_ ? constraint_->forced() : std::span<const int32_t>(),
          .prediction = prediction_ ? &*prediction_ : nullptr,
          .past_replies = options_.past_replies ? options_.past_replies->find(scope()) : nullptr};
}

Request Generation::request() const {
  return {.sequence = &session_->sequence(),
          .sampling = options_.sampling,
          .prompt_length = static_cast<int>(prompt_.size()),
          .logprob_count = options_.alternatives.value_or(-1) + 1,
          .logprobs_mode = options_.logprobs_mode,
          .bias = bias_ ? bias_->list() : std::span<const TokenBias>()};
}

void Generation::commit(VerifyResult result, DraftSource source, StepSeconds seconds) {
  const int position = session_->sequence().length();
  std::vector<int32_t> drafts = std::move(result.drafts);
  if (session_->commit() == Commit::Replay && !drafts.empty()) {
    try {
      result = replay(result.tokens);
    } catch (...) {
      // The session must not keep tokens that the reply lacks, and its anchor is pending again.
      const int32_t anchor = session_->tokens()[position - 1];
      session_->rewind(position - 1);
      session_->sequence().append({&anchor, 1});
      throw;
    }
  } else {
    append(result.tokens);
  }
  last_accepted_ = result.accepted();
  std::vector<int32_t>& tokens = result.tokens;
  if (tokens.back() == kNoToken) {
    tokens.pop_back();
    if (allows_a_token(tokens.size())) {
      end_not_finite();
    } else {
      finish_ = Finish::NoTokenAllowed;
    }
  }
  last_tokens_ = static_cast<int>(tokens.size());
  count({position, source, std::move(drafts), last_accepted_, seconds});
  // Plain decoding would not have run the rows after an end token, so their faults do not count.
  const auto end = std::ranges::find_first_of(tokens, options_.end_tokens);
  if (end != tokens.end()) stop(static_cast<int>(tokens.end() - end) - 1);
  remaining_ -= last_tokens_;
  if (finish_ == Finish::Running && remaining_ == 0) {
    remember_reply();
    finish_ = Finish::Length;
  }
  if (constraint_) constraint_->append(tokens);
  std::copy_n(tokens.begin(), last_tokens_, std::back_inserter(new_tokens_));
  if (options_.alternatives) {
    const auto first = result.logprobs.begin();
    std::move(first, first + last_tokens_, std::back_inserter(new_logprobs_));
  }
}

// Whether the latest step's mask of that row, and the logit bias, leave any token.
bool Generation::allows_a_token(size_t row) const {
  for (int32_t token = 0; token < session_->vocabulary(); ++token) {
    if (constraint_ && (constraint_->mask(row)[token / 32] >> token % 32 & 1) == 0) continue;
    const auto bias = options_.logit_bias.find(token);
    if (bias == options_.logit_bias.end() || bias->second > -HUGE_VALF) return true;
  }
  return false;
}

void Generation::end_not_finite() {
  session_->sequence().evict();  // no later request is to inherit pages that hold a NaN
  finish_ = Finish::NotFinite;
}

void Generation::remember_reply() {
  if (!options_.past_replies || stats_.passes == 0 || session_->drafters().empty()) return;
  options_.past_replies->add(scope(),
                             std::span(session_->tokens()).subspan(lead_in_start(prompt_)));
}

// The anchor and all tokens but the last have been run; the last is the next anchor.
void Generation::append(std::span<const int32_t> tokens) {
  if (tokens.back() == kNoToken) tokens = tokens.first(tokens.size() - 1);
  session_->sequence().append(tokens);
  session_->sequence().commit(static_cast<int>(tokens.size()));
}

// Decodes one token at a time. The verifying pass only says how far to go, and its masks serve
// again, since the replayed tokens are its own as far as they go.
VerifyResult Generation::replay(const std::vector<int32_t>& verified) {
  std::array plain{request()};
  VerifyResult replayed;
  for (const int32_t expected : verified) {
    if (constraint_) plain.front().masks = constraint_->mask(replayed.tokens.size());
    VerifyResult next = std::move(session_->engine()->runner().verify(plain).front());
    append(next.tokens);
    replayed.tokens.push_back(next.tokens.front());
    std::ranges::move(next.logprobs, std::back_inserter(replayed.logprobs));
    if (next.tokens.front() != expected) break;
  }
  return replayed;
}

void Generation::stop(int surplus) {
  if (surplus < 0 || surplus > last_tokens_) {
    fail(Fault::Argument, "surplus must be within the latest pass, not ", surplus);
  }
  if (session_) session_->rewind(static_cast<int>(session_->tokens().size()) - surplus);
  last_tokens_ -= surplus;
  while (last_accepted_ > last_tokens_) --stats_.accepted[--last_accepted_];
  if (!trace_.empty()) trace_.back().accepted = last_accepted_;
  if (session_ && finish_ == Finish::Running) remember_reply();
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
