// The model runner, which turns chunks of sequences into forward passes and CUDA graphs.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "model/draft_model.h"
#include "model/loader.h"
#include "runner/request.h"
#include "runner/staging.h"

namespace draftline {

inline constexpr int kPrefillUnit = 64;  // a padded prefill has a multiple of this many rows

// A model with the device memory that it points into.
template <typename Model>
struct Loaded {
  Storage storage;
  std::unique_ptr<Model> model;
};

// The smallest batch-size bucket that holds `requests`, of which there are up to kMaxLogitRows.
int batch_bucket(int requests);

// The part of a proposer that runs inside the target's CUDA graphs. It reads the target's hidden
// states, and keeps a draft KV cache in each Sequence.
class GraphDrafter {
 public:
  virtual ~GraphDrafter() = default;
  virtual const StateLayout& cache_layout() const = 0;
  virtual int lookahead() const = 0;  // the most rows that it writes past the computed ones
  virtual const AuxHidden& aux_hidden() const = 0;

  // Stages its inputs, and returns the op calls that make the requests' graph_drafts. The requests'
  // rows lie end to end in the device array `tokens`, and each draft is sampled into its row.
  // `longest` is a loose bound on one request's drafts, or 0.
  virtual std::function<void()> stage_drafts(std::span<const Request> requests, int32_t* tokens,
                                             int longest) = 0;
  // Likewise, the op calls that extend the draft caches from the hidden states of the chunks' pass;
  // empty if there are none. `batch` has its rows with the draft caches' page tables.
  virtual std::function<void()> stage_observe(std::span<const Chunk> chunks, const int32_t* tokens,
                                              const ForwardBatch& batch) = 0;
  // For copies whose addresses no graph could hold: before the chunks are staged, and after their
  // pass is launched.
  virtual void before_pass(std::span<const Chunk> /*chunks*/) {}
  virtual void after_pass(std::span<const Chunk> /*chunks*/) {}
};

// Runs one model's forward passes: it stages their inputs, pads them, and launches them as CUDA
// graphs where the device has those. It trusts its arguments and serves one caller at a time.
class Runner {
 public:
  Runner(Backend& backend, Loaded<Target> target);

  // Must be called before any sequence with a draft cache is made.
  void attach(GraphDrafter& drafter) { drafter_ = &drafter; }

  Backend& backend() const { return backend_; }
  const Target& target() const { return *target_.model; }
  const ModelShape& shape() const { return target_.model->shape(); }
  // Over all of the target's expert caches.
  ExpertReads expert_reads() const;
  Sequence new_sequence(int context, bool with_draft_cache) const;

  // Computes and commits the chunks in one pass, which `padded` rounds up to whole kPrefillUnits.
  void prefill(std::vector<Chunk> chunks, bool padded = false, RowKind kind = RowKind::Prompt);
  // Computes and commits a chunk with logits, [rows][vocabulary]. They stay on the device unless
  // `to_host`, and are valid until the next call on the device.
  std::span<const float> evaluate(Chunk chunk, bool to_host);

  // Computes and commits up to kMaxLogitRows rows of prompts, and returns for each row the first
  // logprob_counts[its chunk] entries of the next token's raw logprobs. The logits never leave the
  // device. The result is valid until the next call on the device.
  std::span<const Logprobs> score(std::vector<Chunk> chunks, std::vector<int> logprob_counts,
                                  bool padded);

  // Adds padding requests and padding drafts, so that request i has drafts[i] drafts, or fewer at
  // the end of its context. If one has graph_drafts, all get them. No row affects another's bits.
  void pad(std::vector<Request>& requests, std::span<const int> drafts);
  // One speculative step: draft, forward, sample and accept as one graph, with one wait for the
  // device. The state of every row is written, but committing it is up to the caller. `longest` is
  // a loose bound on one request's drafts, with which more steps share a graph.
  //
  // Masks that depend on the drafts are written by `fill_masks`, which gets every request's drafts
  // while the forward pass runs. It may let other threads use the runner, but must have it to
  // itself again when it returns or throws.
  using FillMasks = std::function<void(std::span<const std::vector<int32_t>> drafts)>;
  std::vector<VerifyResult> verify(std::span<const Request> requests, int longest = 0,
                                   const FillMasks& fill_masks = {});

  // The rest are the parts of a pass, from which proposers build their own: begin(), then put
  // inputs in staging() and stage() the rows under a PassGuard, then launch(). Until begin(), the
  // runner's and the drafter's buffers may belong to a step that is waiting for its masks.
  enum class Pass { Prefill, Verify, Draft };
  struct StagedRows {
    ForwardBatch batch;
    std::optional<ForwardBatch> draft_batch;  // the same rows, with the draft caches' page tables
  };

  void begin(Pass pass);
  StagingBuffer& staging() { return staging_; }
  StagedRows stage(std::span<const Chunk> chunks, RowKind kind, int longest_slice = 0);
  // Uploads what was staged, and calls `ops` or replays their graph.
  void launch(const std::function<void()>& ops);
  void forward(const StagedRows& rows, const int32_t* tokens, float* logits) const;
  float* logits() const { return logits_.data(); }
  Logprobs* logprobs() const { return logprobs_.data(); }

 private:
  class Verification;  // verify.cpp

  Sequence& padding(int length, bool with_draft_cache);
  void pad(std::vector<Chunk>& chunks);
  std::span<const float> compute(std::span<const Chunk> chunks, RowKind kind, float* logits,
                                 bool to_host, std::span<const int> logprob_counts = {});
  std::function<void()> stage_scores(std::span<const Chunk> chunks,
                                     std::span<const int> logprob_counts);
  std::span<const Logprobs> fetch_logprobs(int rows);
  void save_paused();

  Backend& backend_;
  int serial_;  // keeps its graph keys apart from those of other runners on the back end
  Loaded<Target> target_;
  GraphDrafter* drafter_ = nullptr;
  std::array<std::optional<Sequence>, 2> padding_;  // without a draft cache, and with one
  StagingBuffer staging_;
  Buffer<float> logits_;       // [kMaxLogitRows][vocabulary]
  Buffer<Logprobs> logprobs_;  // [kMaxLogitRows]
  Buffer<float> raw_logits_;   // a copy of the logits, allocated once raw logprobs need it
  Buffer<uint32_t> masks_;     // [kMaxLogitRows][mask_words]
  std::vector<uint32_t> host_masks_;
  Verification* paused_ = nullptr;  // the step whose fill_masks is running, unless it was saved
};

}  // namespace draftline
