#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "speculate/draft_policy.h"
#include "speculate/model_drafter.h"
#include "speculate/ngram.h"

namespace draftline {

enum class DraftSource { None, Model, Ngram, Function };

enum class Commit {
  Direct,  // keep the state that the verifying pass computed
  Replay,  // decode accepted tokens again one at a time: exact by construction, and the audit
};

using DraftFunction = std::function<std::vector<int32_t>(const std::vector<int32_t>& tokens)>;

struct SessionOptions {
  std::optional<int> context;  // the model's own if unset
  DraftSource source = DraftSource::None;
  DraftFunction function;           // for DraftSource::Function
  std::optional<int> draft_tokens;  // adapts if unset
  Commit commit = Commit::Direct;
  bool lookup =
      true;  // whether an adaptive length may prefer an n-gram match to the model's drafter
};

// Refuses ids outside the vocabulary, calling them `origin`.
void check_ids(std::span<const int32_t> ids, int vocabulary, const char* origin);
// How many tokens two texts open with in common.
int shared_length(std::span<const int32_t> a, std::span<const int32_t> b);

// One conversation with a model. Sessions of one engine may be used from different threads, each
// from one at a time.
class Session {
 public:
  Session(std::shared_ptr<Engine> engine, SessionOptions options);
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

  // Where `prompt` parts from the session's latest prompt, as after a system message; else 0.
  int fork_with(std::span<const int32_t> prompt) const;
  // Makes `prompt` the session's tokens, and returns how many keep their state. `fork` is where it
  // parts from other sessions' prompts.
  int adopt(std::span<const int32_t> prompt, int fork = 0);

  // Computes one chunk of the tokens that lack state, sparing the last `spare`. False if none did.
  bool prefill(int spare = 0);

  // Appends up to kMaxLogitRows ids and shows their logits to `read`. Without a reader they are
  // computed but stay on the device.
  void eval(std::span<const int32_t> ids, const std::function<void(std::span<const float>)>& read);

  Proposal propose(int32_t anchor);

  // Up to `count` drafts from a source other than the model's drafter. `text` is the session's
  // tokens, and perhaps one more. It may run the caller's own code, so the engine must not be
  // locked.
  std::vector<int32_t> look_up(const std::vector<int32_t>& text, int count);
  Match match(int count) { return ngrams_.find(tokens(), count); }

  // For the decode loop, which runs passes on many sessions at once.
  const std::shared_ptr<Engine>& engine() const { return engine_; }
  const SessionOptions& options() const { return options_; }
  bool drafts_blocks() const { return sequence_->draft_cache() != nullptr; }
  Follower* follower() const { return follower_.get(); }  // if an ordinary model drafts for it
  bool takes_matches() const {
    return options_.source == DraftSource::Model && !options_.draft_tokens && options_.lookup;
  }
  // The most drafts in a cycle: from its own source, and from any.
  int own_drafts() const { return own_drafts_; }
  int max_drafts() const { return std::max(own_drafts_, takes_matches() ? kLookupDrafts : 0); }
  std::string scope;
  DraftPolicy& policy() { return policy_; }
  Sequence& sequence() { return *sequence_; }

  // The positions that the target's cache has memory for.
  int cache_extent() const { return sequence_->extent(); }
  // Frees the caches but keeps the tokens, whose state is computed again when it is needed.
  void evict();

  // The target's state and the drafter's, for audits, once every token is computed.
  std::vector<uint16_t> target_state();
  std::vector<uint16_t> draft_state();
  size_t target_cache_bytes() const { return sequence_->target_bytes(); }
  size_t draft_cache_bytes() const {
    return follower_ ? follower_->sequence.target_bytes() : sequence_->draft_bytes();
  }

 private:
  void catch_up(int spare = 0);

  std::shared_ptr<Engine> engine_;
  SessionOptions options_;
  int own_drafts_ = 0;
  int prompt_length_ = 0;
  DraftPolicy policy_;  // for the replies that it makes alone
  NgramIndex ngrams_;
  std::unique_ptr<Sequence> sequence_;
  std::unique_ptr<Follower> follower_;
};

}  // namespace draftline
