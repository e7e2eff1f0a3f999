#include "engine/generation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/stopwatch.h"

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
}

}  // namespace

Generation::Generation(std::shared_ptr<Session> session, std::span<const int32_t> prompt,
                       GenerationOptions options)
    : session_(std::move(session)), options_(std::move(options)) {
  check(options_);
  if (std::ssize(prompt) >= session_->context()) {
    fail(Fault::Context, "a prompt of ", prompt.size(),
         " tokens leaves no room for a reply in a context of ", session_->context());
  }
  stats_.reused_tokens = session_->adopt(prompt);
  remaining_ = std::min(options_.max_tokens, session_->context() - static_cast<int>(prompt.size()));
}

std::vector<int32_t> Generation::advance(double seconds) {
  std::vector<int32_t> tokens;
  const Stopwatch total;
  while (finish_ == Finish::Running) {
    const Stopwatch pass;
    if (session_->prefill(1)) {
      stats_.prefill_seconds += pass.seconds();
    } else {
      if (remaining_ > 0) decode(tokens);
      if (finish_ == Finish::Running && remaining_ == 0) finish_ = Finish::Length;
      stats_.decode_seconds += pass.seconds();
    }
    if (total.seconds() >= seconds) break;
  }
  return tokens;
}

void Generation::decode(std::vector<int32_t>& out) {
  auto [tokens, drafted] = session_->cycle(options_.sampling, remaining_);
  last_tokens_ = static_cast<int>(tokens.size());
  last_accepted_ = last_tokens_ - 1;
  count(drafted, last_accepted_);
  if (const auto end = std::ranges::find_first_of(tokens, options_.end_tokens);
      end != tokens.end()) {
    stop(static_cast<int>(tokens.end() - end) - 1);
    tokens.resize(last_tokens_);
  }
  remaining_ -= last_tokens_;
  out.insert(out.end(), tokens.begin(), tokens.end());
}

void Generation::stop(int surplus) {
  require(surplus >= 0 && surplus <= last_tokens_, "surplus", "within the latest pass", surplus);
  session_->rewind(static_cast<int>(session_->tokens().size()) - surplus);
  last_tokens_ -= surplus;
  while (last_accepted_ > last_tokens_) --stats_.accepted[--last_accepted_];
  finish_ = Finish::Stop;
}

void Generation::count(int drafted, int accepted) {
  ++stats_.passes;
  const size_t positions = std::max<size_t>(stats_.drafted.size(), drafted);
  stats_.drafted.resize(positions);
  stats_.accepted.resize(positions);
  for (int j = 0; j < drafted; ++j) {
    ++stats_.drafted[j];
    stats_.accepted[j] += j < accepted ? 1 : 0;
  }
}

}  // namespace draftline
