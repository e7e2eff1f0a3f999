#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "speculate/draft_policy.h"
#include "speculate/function_proposer.h"

namespace draftline {

enum class Commit {
  Direct,  // keep the state that the verifying pass computed
  Replay,  // decode accepted tokens again one at a time: exact by construction, and the audit
};

struct SessionOptions {
  std::optional<int> context;  // the model's own if unset
  DraftSource source = DraftSource::None;
  DraftFunction function;           // for DraftSource::Function
  std::optional<int> draft_tokens;  // adapts if unset
  Commit commit = Commit::Direct;
  bool lookup = true;  // whether an adaptive length may prefer n-gram lookup to the model's drafter
};

struct Proposal {
  std::vector<int32_t> tokens;
  std::vector<float> logits;      // [tokens][the drafter's logit columns], from a block drafter
  std::vector<float> confidence;  // that each is accepted if those before are; empty if unknown
};

int common_prefix_length(std::span<const int32_t> a, std::span<const int32_t> b);

// One conversation with a model: its tokens, the target's state and its proposers'. Sessions of one
// engine may be used from different threads, each from one at a time.
class Session {
 public:
  struct Drafter {
    std::shared_ptr<Proposer> proposer;
    int limit;  // the most drafts in a step
    std::unique_ptr<ProposerState> state;
  };

  // Refuses an explicit context that the free memory could not hold.
  Session(const std::shared_ptr<Engine>& engine, const SessionOptions& options);
  // With a `context` that the caller has checked.
  Session(std::shared_ptr<Engine> engine, const SessionOptions& options, int context);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const std::vector<int32_t>& tokens() const { return sequence_->tokens(); }
  int context() const { return sequence_->context(); }
  int vocabulary() const { return engine_->shape().vocabulary; }

  // Refuses ids outside the vocabulary, and more of them than fit after `kept` tokens.
  void check(std::span<const int32_t> ids, size_t kept) const;

  // Only notes the tokens; whatever needs their state computes it.
  void append(std::span<const int32_t> ids);
  void rewind(int length);
  void reset();
  // Frees the caches but keeps the tokens, whose state is computed again when it is needed.
  void evict();

  // The length of the prefix that `prompt` shares with the session's latest prompt, such as a
  // system message. It is 0 if `prompt` only continues that one.
  int shared_prefix(std::span<const int32_t> prompt) const;
  // Makes `prompt` the session's tokens, and returns how many keep their state. Its first `shared`
  // tokens also open other sessions' prompts.
  int adopt(std::span<const int32_t> prompt, int shared = 0);
  // The prefix cache's scope. Changing it forgets the tokens.
  const std::string& scope() const { return scope_; }
  void set_scope(const std::string& scope);

  // Computes one chunk of the pending tokens, but not the last `spare`. False if there are none.
  bool prefill(int spare = 0);
  // Appends up to kMaxLogitRows ids and writes their logits, [ids][vocabulary]. If a row's are not
  // finite, it takes the ids back and throws.
  void eval(std::span<const int32_t> ids, std::span<float> logits);
  // The pass of eval() alone, for benchmarks. The logits reach the host only with `to_host`.
  void forward(std::span<const int32_t> ids, bool to_host) { run(ids, to_host, nullptr); }
  // The greedy drafts after the session's tokens and `anchor`.
  Proposal propose(int32_t anchor);

  // For the decode loop and the scheduler, which run many sessions at once.
  const std::shared_ptr<Engine>& engine() const { return engine_; }
  Sequence& sequence() const { return *sequence_; }
  std::span<const Drafter> drafters() const { return drafters_; }  // its own first
  int max_drafts() const;
  bool adaptive() const { return adaptive_; }
  Commit commit() const { return commit_; }
  DraftPolicy& policy() { return policy_; }                 // for the replies that it makes alone
  int cache_extent() const { return sequence_->extent(); }  // positions that have memory

  // The target's state and the drafter's, for audits, once every token is computed.
  std::vector<uint16_t> target_state();
  std::vector<uint16_t> draft_state();
  size_t target_cache_bytes() const { return sequence_->target_bytes(); }
  size_t draft_cache_bytes() const;

 private:
  void catch_up(int spare = 0);
  void run(std::span<const int32_t> ids, bool to_host, float* logits);

  std::shared_ptr<Engine> engine_;
  std::vector<Drafter> drafters_;
  bool adaptive_;
  Commit commit_;
  std::unique_ptr<Sequence> sequence_;
  int prompt_length_ = 0;
  std::string scope_;
  DraftPolicy policy_;
};

}  // namespace draftline
