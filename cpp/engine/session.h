// A session, which is one sequence of tokens with its caches and proposers, and its options.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/prefix_cache.h"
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
  // One of a scheduler's, with a `context` that it has checked and memory from its `pool`.
  Session(std::shared_ptr<Engine> engine, const SessionOptions& options, int context,
          const PagePool* pool);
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

  // Makes `prompt` the session's tokens, and returns how many keep their state. Checkpoints are
  // planned after the `turn_ends` in it.
  int adopt(std::span<const int32_t> prompt, std::span<const int32_t> turn_ends = {});
  // Makes it a fork of `other`, which has the same engine and drafter. They share their pages until
  // one of them writes to one.
  void copy_from(Session& other);
  // The state of its tokens, in bytes that only the same build, device, model and drafter can use.
  // `sink` is called while the engine is not locked.
  void save_state(const ByteSink& sink);
  // Takes what save_state() wrote for the tokens that it now holds.
  void load_state(std::span<const std::byte> bytes);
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
  DraftPolicy& policy() { return policy_; }  // for the replies that it makes alone

  // Takes the state of up to `most` leading tokens from the prefix cache, in place of its own.
  void resume(PrefixCache& cache, int most, bool every_checkpoint = false);
  // Adds the state of its computed tokens to the prefix cache. See Sequence::publish.
  void publish(PrefixCache& cache, bool ending);
  // Asks every model for a checkpoint there.
  void plan_checkpoint(int position, CheckpointReason reason);
  // What its pool grows by until the end of the next step in which it decodes.
  CacheSize growth() const;

  // The target's state and the drafter's, for audits, once every token is computed.
  std::vector<uint16_t> target_state();
  std::vector<uint16_t> draft_state();
  size_t target_cache_bytes() const { return sequence_->target_bytes(); }
  size_t draft_cache_bytes() const;

 private:
  void sync_drafters();
  void plan_checkpoints();
  void restore(const std::function<Snapshot(int model)>& snapshot_of);
  void catch_up(int spare = 0);
  void run(std::span<const int32_t> ids, bool to_host, float* logits);

  std::shared_ptr<Engine> engine_;
  std::vector<Drafter> drafters_;
  bool adaptive_;
  Commit commit_;
  std::unique_ptr<Sequence> sequence_;
  std::vector<Sequence*> caches_;   // the target's, then a draft model's if there is one
  std::vector<int32_t> turn_ends_;  // of the latest prompt
  std::string scope_;
  DraftPolicy policy_;
};

}  // namespace draftline
