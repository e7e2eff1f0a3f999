#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/session.h"

namespace draftline {

enum class Finish { Running, Stop, Length, NotFinite };

struct GenerationOptions {
  int max_tokens = 256;
  Sampling sampling;
  std::vector<int32_t> end_tokens;
  std::optional<int> alternatives;  // if set, each token is scored, beside this many others
  bool trace = false;
  std::string scope;  // a cached prefix is reused only under an equal scope
};

// One verifying pass of a reply.
struct TracedCycle {
  int position;        // of the first draft, in the session's tokens
  DraftSource source;  // None if there were no drafts
  std::vector<int32_t> drafts;
  int accepted;
  CycleSeconds seconds;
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

// One reply in the making. A Stepper advances it, alone or among others.
class Generation {
 public:
  // Checks everything. It has no session until start().
  Generation(std::span<const int32_t> prompt, GenerationOptions options, int context,
             int vocabulary);
  // The same, started at once.
  Generation(const std::shared_ptr<Session>& session, std::span<const int32_t> prompt,
             GenerationOptions options);

  // Makes the prompt the session's tokens, with `fork` as for Session::adopt.
  void start(std::shared_ptr<Session> session, int fork = 0);
  // Gives the session up, once the reply has ended.
  std::shared_ptr<Session> release() { return std::move(session_); }

  // Runs at least one step as a batch of one, and more until `seconds` are up or the reply ends.
  void advance(double seconds);

  // What has been made since the last call. An end token is the last of the tokens.
  std::vector<int32_t> take_tokens() { return std::exchange(new_tokens_, {}); }
  std::vector<std::vector<Logprob>> take_scores() { return std::exchange(new_scores_, {}); }
  bool has_news() const { return !new_tokens_.empty() || finish_ != Finish::Running; }

  // Ends the reply, and takes the last `surplus` tokens of the latest pass back from the session
  // and the statistics.
  void stop(int surplus);

  const std::vector<int32_t>& prompt() const { return prompt_; }
  const std::string& scope() const { return options_.scope; }
  Session& session() const { return *session_; }
  Finish finish() const { return finish_; }
  const GenerationStats& stats() const { return stats_; }
  const std::vector<TracedCycle>& trace() const { return trace_; }  // empty unless asked for

 private:
  friend class Stepper;

  // The tokens before the anchor that lack state.
  int backlog() const {
    return session_->sequence().length() - 1 - session_->sequence().computed();
  }
  // Its part in a cycle, as yet without drafts.
  Request request() const;
  // Takes the outcome of a cycle. The engine must be locked.
  void settle(Verdict verdict, DraftSource source, CycleSeconds seconds);

  void commit(const std::vector<int32_t>& tokens);
  Verdict replay(const std::vector<int32_t>& verified);
  void count(TracedCycle cycle);

  std::vector<int32_t> prompt_;
  GenerationOptions options_;
  std::shared_ptr<Session> session_;
  int remaining_;
  int last_tokens_ = 0;    // from the latest pass
  int last_accepted_ = 0;  // of those, the drafts
  std::vector<int32_t> new_tokens_;
  std::vector<std::vector<Logprob>> new_scores_;
  Finish finish_ = Finish::Running;
  GenerationStats stats_;
  std::vector<TracedCycle> trace_;
  Acceptance acceptance_;  // its own, which decides its share of the drafts
};

}  // namespace draftline
