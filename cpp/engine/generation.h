#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/session.h"

namespace draftline {

// NotFinite: the logits of the next token were not numbers. The tokens before it stand.
enum class Finish { Running, Stop, Length, NotFinite };

struct GenerationOptions {
  int max_tokens = 256;
  Sampling sampling;
  std::vector<int32_t> end_tokens;
  std::optional<int> alternatives;  // if set, logprobs are kept, with this many top tokens'
  bool trace = false;
  std::string scope;  // a cached prefix is reused only under an equal scope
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

// One request's reply and statistics. engine/decode_loop.h advances it, alone or in a batch.
class Generation {
 public:
  // Checks everything. It has no session until start().
  Generation(std::span<const int32_t> prompt, GenerationOptions options, int context,
             int vocabulary);
  // Checks everything, and starts at once.
  Generation(const std::shared_ptr<Session>& session, std::span<const int32_t> prompt,
             GenerationOptions options);

  // Makes the prompt the session's tokens, with `shared` as for Session::adopt.
  void start(std::shared_ptr<Session> session, int shared = 0);
  // Gives the session up, once the reply has ended.
  std::shared_ptr<Session> release() { return std::move(session_); }

  // What has been made since the last call. An end token is the last of the tokens.
  std::vector<int32_t> take_tokens() { return std::exchange(new_tokens_, {}); }
  std::vector<std::vector<Logprob>> take_logprobs() { return std::exchange(new_logprobs_, {}); }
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

  // For the decode loop.
  int remaining() const { return remaining_; }  // tokens
  Request request() const;                      // as yet without drafts
  // Appends a step's tokens to the session and the reply. The engine must be locked.
  void commit(VerifyResult result, DraftSource source, StepSeconds seconds);
  void end_after_prefill() { finish_ = Finish::Length; }
  GenerationStats& stats() { return stats_; }
  PositionRates& acceptance() { return acceptance_; }

 private:
  void append(std::span<const int32_t> tokens);
  VerifyResult replay(const std::vector<int32_t>& verified);
  void count(TracedStep step);

  std::vector<int32_t> prompt_;
  GenerationOptions options_;
  std::shared_ptr<Session> session_;
  int remaining_;
  int last_tokens_ = 0;    // from the latest pass
  int last_accepted_ = 0;  // of those, the drafts
  std::vector<int32_t> new_tokens_;
  std::vector<std::vector<Logprob>> new_logprobs_;
  Finish finish_ = Finish::Running;
  GenerationStats stats_;
  std::vector<TracedStep> trace_;
  PositionRates acceptance_;  // decides its share of a batch's draft rows
};

}  // namespace draftline
