#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/sequence.h"
#include "engine/mailbox.h"
#include "models/registry.h"

namespace draftline {

inline constexpr int kLookupDrafts = 15;  // the most that an adaptive length takes from a match

class ModelDrafter;  // speculate/model_drafter.h
struct TokenMap;

// One sequence's part in a cycle. Its last token is the anchor, and all before it are computed.
struct Request {
  Sequence* sequence;
  Sampling sampling;
  std::vector<int32_t> drafts;  // to verify after the anchor
  int block_drafts = 0;         // or else, how many the model's drafter is to make
  int prompt_length = 0;        // the tokens from here on are the reply
  int scores = 0;               // how many to report with each token: its own, then alternatives

  int draft_count() const { return std::max(block_drafts, static_cast<int>(drafts.size())); }
};

struct CycleOptions {
  int longest = 0;     // a loose bound on the drafts of one request, so that cycles share a key
  bool rated = false;  // whether to report confidences, if the block drafter has a head for them
};

struct Verdict {
  std::vector<int32_t> drafts;
  std::vector<int32_t> tokens;  // the accepted drafts, then the target's own next token
  std::vector<std::vector<Logprob>> scores;  // for each of those, if any were asked for
  std::vector<float> confidence;             // in each draft, or empty
  double block_seconds = 0;  // of the block drafter's pass for all requests, by the device's clock

  int accepted() const { return static_cast<int>(tokens.size()) - 1; }
  // Forgets all that came of the drafts after the first `count`.
  void keep(size_t count);
};

// A model's next token.
struct Guess {
  int32_t token;
  float confidence;
};

struct Proposal {
  std::vector<int32_t> tokens;
  std::vector<float> logits;      // [tokens][the drafter's logit columns]
  std::vector<float> confidence;  // that each is accepted if those before are; empty if unknown
};

// A target and its drafter on one device, and the passes that they can run. It trusts its
// arguments, which Session checks, and serves one caller at a time: hold mutex().
class Engine {
 public:
  Engine(std::shared_ptr<Backend> backend, const std::string& target_path,
         const std::optional<std::string>& drafter_path, const DraftOptions& draft_options = {});
  Engine(std::shared_ptr<Backend> backend, const GgufFile& target_file,
         const GgufFile* drafter_file, const DraftOptions& draft_options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Loads an ordinary model to take a block drafter's place. No session may exist yet.
  void load_model_drafter(const std::string& path, TokenMap map);

  std::mutex& mutex() { return mutex_; }
  std::string device() const { return backend_->description(); }
  bool is_gpu() const { return backend_->is_gpu(); }
  size_t free_memory() const { return backend_->free_memory(); }
  bool captures_graphs() const { return backend_->captures_graphs(); }
  const ModelShape& shape() const { return target_->shape(); }
  const DraftModel* drafter() const { return drafter_.get(); }
  ModelDrafter* model_drafter() const { return model_drafter_.get(); }

  // Throws unless the free memory could hold a sequence that long.
  void check_context(int context, bool with_draft_cache) const;
  Sequence new_sequence(int context, bool with_draft_cache);
  // A sequence of up to 64 tokens that lack state, for rows that only round a pass up.
  Sequence& filler(int length, bool with_draft_cache);

  // Computes and commits the sequence's next `rows` tokens.
  void prefill(Sequence& sequence, int rows);
  // The same with logits, which stay on the device unless `deliver`. They last until the next pass.
  std::span<const float> evaluate(Sequence& sequence, int rows, bool deliver);

  // Prefills several sequences in one pass, which `padded` rounds up to one of a few sizes.
  void prefill(std::vector<Run> runs, bool padded, Rows kind = Rows::Prompt);

  // The drafter's greedy drafts after the computed tokens and `anchor`.
  Proposal propose(Sequence& sequence, int32_t anchor, int drafts);

  // The drafts that a cycle would make for `request`, with a confidence in each and no logits.
  Proposal draft(const Request& request);

  // Drafts, verifies, samples and accepts, waiting for the device once. The state of every verified
  // row is written, but committing it is up to the caller.
  std::vector<Verdict> cycle(std::span<const Request> requests, CycleOptions options = {});

  // For an engine that drafts: runs each sequence's tokens that lack state, filled up to
  // `least_rows`, and draws the one after them. Committing is up to the caller. `allowed` may mask
  // the draw, and `ids` give it in another vocabulary, whose noise it then uses.
  std::vector<Guess> guess(std::span<const Request> requests, int least_rows,
                           const uint32_t* allowed, const int32_t* ids);

  std::shared_ptr<GgufFile> file;
  std::string passed_over;

 private:
  // The same rows, addressed to the target's caches and to the drafter's.
  struct TargetPass {
    ForwardBatch batch;
    std::optional<ForwardBatch> observed;
  };

  TargetPass stage_target(std::span<const Run> runs, Rows kind);
  DraftPass stage_block(std::span<const Request> requests, std::span<const int32_t> host_tokens,
                        int32_t* tokens);
  DraftPass run_block(const Request& request, int32_t anchor);
  void run_target(const TargetPass& pass, const int32_t* tokens, float* logits);
  std::span<const float> compute(std::span<const Run> runs, Rows kind, float* logits, bool deliver);
  void fetch_scores(std::span<const Request> requests, int rows, std::span<Verdict> verdicts);

  std::mutex mutex_;
  std::shared_ptr<Backend> backend_;  // before all that it allocated
  int serial_;  // keeps its keys apart from those of another engine on that back end
  Storage storage_;
  std::unique_ptr<Target> target_;
  std::unique_ptr<DraftModel> drafter_;
  std::unique_ptr<ModelDrafter> model_drafter_;
  std::array<std::optional<Sequence>, 2> fillers_;  // without a draft cache, and with one
  Mailbox mailbox_;
  Buffer<float> logits_;     // [kMaxLogitRows][vocabulary]
  Buffer<Logprobs> scores_;  // [kMaxLogitRows]
};

}  // namespace draftline
