// A request in progress, with its output so far, its statistics and why it ended.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/generation_options.h"
#include "engine/session.h"

namespace draftline {

// After a failure, the tokens before it stand.
enum class Finish {
  Running,
  Stop,
  Length,
  NotFinite,       // the logits of the next token were not numbers
  NoTokenAllowed,  // the constraint and the logit bias left none
  DeviceFailed,    // out of memory even alone, or another fault of the device: see failure()
};

// One speculative step of a reply.
struct TracedStep {
  int position;        // of the first draft, in the session's tokens
  DraftSource source;  // None if there were no drafts
  std::vector<int32_t> drafts;
  int accepted;
  StepSeconds seconds;
};

struct GenerationStats {
  int reused_tokens = 0;
  int passes = 0;         // verifying passes
  int lookup_passes = 0;  // those whose drafts were an n-gram match
  // By draft position: how often a draft was made, and how often accepted.
  std::vector<int> drafted, accepted;
  double prefill_seconds = 0;
  double decode_seconds = 0;
  double draft_seconds = 0;  // this and the next are parts of that
  double verify_seconds = 0;
};

// One request's reply and statistics. engine/decode_loop.h advances it, alone or in a batch. It
// must not be destroyed while the engine is locked.
class Generation {
 public:
  // Checks everything. It has no session until start().
  Generation(std::span<const int32_t> prompt, GenerationOptions options, int context,
             int vocabulary);
  // Checks everything, and starts at once.
  Generation(const std::shared_ptr<Session>& session, std::span<const int32_t> prompt,
             GenerationOptions options);

  // Makes the prompt the session's tokens.
  void start(std::shared_ptr<Session> session);
  // Ends the reply because the device cannot run it, even alone.
  void fail_on_device(std::string why) {
    failure_ = std::move(why);
    finish_ = Finish::DeviceFailed;
  }
  const std::string& failure() const { return failure_; }
  // Gives the session up, once the reply has ended.
  std::shared_ptr<Session> release() { return std::move(session_); }

  // What has been made since the last call. An end token is the last of the tokens.
  std::vector<int32_t> take_tokens() { return std::exchange(new_tokens_, {}); }
  std::vector<std::vector<Logprob>> take_logprobs() { return std::exchange(new_logprobs_, {}); }
  std::vector<std::vector<Logprob>> take_prompt_logprobs() {
    return std::exchange(prompt_logprobs_, {});
  }
  bool has_output() const { return !new_tokens_.empty() || finish_ != Finish::Running; }

  // Ends the reply, and takes the last `surplus` tokens of the latest pass back from the session
  // and the statistics.
  void stop(int surplus);

  const std::vector<int32_t>& prompt() const { return prompt_; }
  const std::string& scope() const { return options_.scope; }
  Session& session() const { return *session_; }
  Finish finish() const { return finish_; }
  const GenerationStats& stats() const { return stats_; }
  const std::vector<TracedStep>& trace() const { return trace_; }  // empty unless asked for

  int prefilled() const;  // how many of the prompt's tokens are computed
  // The tokens that the target has yet to compute, once started. The anchor is not among them.
  int pending_prefill() const { return session_->sequence().pending() - 1; }
  // The most leading tokens whose state may come from a cache. The logits of the rest are needed.
  int reusable() const { return next_scored_ - 1; }

  // For the decode loop, which calls prepare() before each step, with the engine unlocked.
  void prepare();
  // Whether prompt logprobs are still to come, from the rows from reusable() on.
  bool scoring() const { return next_scored_ < std::ssize(prompt_); }
  int prompt_logprob_count() const { return options_.prompt_alternatives.value_or(-1) + 1; }
  void add_prompt_logprobs(std::span<const Logprobs> rows);  // the engine must be locked
  ConstrainedReply* constraint() { return constraint_ ? &*constraint_ : nullptr; }
  DraftQuery draft_query();
  int remaining() const { return remaining_; }  // tokens
  Request request() const;                      // as yet without drafts or masks
  // Appends a step's tokens to the session and the reply. The engine must be locked.
  void commit(VerifyResult result, DraftSource source, StepSeconds seconds);
  void end_after_prefill() { finish_ = Finish::Length; }
  GenerationStats& stats() { return stats_; }
  PositionRates& acceptance() { return acceptance_; }

 private:
  class DeviceBias;

  bool allows_a_token(size_t row) const;
  void end_not_finite();
  void remember_reply();
  void append(std::span<const int32_t> tokens);
  VerifyResult replay(const std::vector<int32_t>& verified);
  void count(TracedStep step);

  std::vector<int32_t> prompt_;
  GenerationOptions options_;
  std::shared_ptr<Session> session_;
  std::optional<ConstrainedReply> constraint_;
  std::shared_ptr<const DeviceBias> bias_;  // from the first step on
  std::optional<Corpus> prediction_;
  int remaining_;
  int next_scored_;        // the first prompt position that lacks a wanted logprob, else the length
  int last_tokens_ = 0;    // from the latest pass
  int last_accepted_ = 0;  // of those, the drafts
  std::vector<int32_t> new_tokens_;
  std::vector<std::vector<Logprob>> new_logprobs_;
  std::vector<std::vector<Logprob>> prompt_logprobs_;
  Finish finish_ = Finish::Running;
  std::string failure_;
  GenerationStats stats_;
  std::vector<TracedStep> trace_;
  PositionRates acceptance_;  // decides its share of a batch's draft rows
};

}  // namespace draftline
