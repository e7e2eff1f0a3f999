// What the engine knows of targets and drafters.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cache/layout.h"
#include "model/loader.h"
#include "ops/backend.h"
#include "ops/drafting.h"

namespace draftline {

inline constexpr int kMaxContext = 1 << 24;  // positions must be exact as floats
inline constexpr int kMaxDrafts = 63;        // in one cycle

// The residual streams that a drafter reads, copied side by side during the target's pass.
struct Taps {
  std::vector<int> depths;  // 0 is the embedding, n the stream after n layers
  float scale = 1;
  Activations* out = nullptr;
};

struct ModelShape : StateLayout {
  int layers = 0;
  int width = 0;
  int vocabulary = 0;  // 0 for a drafter, which uses its target's
  int context = 0;
};

class Target {
 public:
  virtual ~Target() = default;
  virtual const ModelShape& shape() const = 0;
  virtual const Weight* embedding() const = 0;
  virtual const Weight* head() const = 0;
  // The head as stored, for a drafter that takes some of its rows. Good only while the file is
  // open.
  virtual const Tensor& stored_head() const = 0;
  // For a drafter whose file leaves its sizes to the target's. Good only while the Loader lasts.
  virtual const Metadata& stored_keys() const = 0;

  // Runs a step's rows and caches them. `taps` and `logits` may be null.
  virtual void forward(Backend& ops, const Step& step, const int32_t* tokens, const Taps* taps,
                       float* logits) const = 0;
};

// One pass of a block drafter: a segment of block_size() rows per sequence.
struct DraftPass {
  Step step;
  const int32_t* inputs;  // per row: the anchor, then mask tokens
  int drafts;             // over all sequences
  const int32_t* select;  // per draft: the row that predicts it
  const Draw* draws;      // per draft
  float* logits;          // per draft
  int32_t* tokens;        // where the draws' slots are
  Chains chains;          // each sequence's drafts
  float* confidence;      // per draft, from a drafter that has it; may be null

  DraftSlots slots() const { return {draws, tokens}; }
};

// Each replaces what the drafter's file says.
struct DraftOptions {
  std::optional<int> window;  // for every layer; 0 is unlimited
  std::optional<bool> causal;
  std::optional<double> embedding_scale;
  std::optional<double> yarn_factor;
  std::optional<int> yarn_context;  // with yarn_factor: the length that it stretches
  std::optional<int> pool;          // Domino's candidates; 0 is the whole vocabulary
  std::optional<bool> shortlist;    // whether to draft only from the file's; by default, on a CPU
};

class Drafter {
 public:
  virtual ~Drafter() = default;
  virtual const ModelShape& shape() const = 0;
  virtual const Taps& taps() const = 0;
  virtual int block_size() const = 0;
  virtual int max_drafts() const = 0;
  virtual int32_t mask_token() const = 0;
  virtual int first_row() const = 0;      // of a block: the one that predicts the first draft
  virtual int logit_columns() const = 0;  // fewer than the vocabulary if it drafts only some tokens
  virtual int column_of(int32_t token) const = 0;  // in the logits, of a token that it drafted
  virtual bool has_confidence() const = 0;

  // Caches what the target's last pass tapped. `step` has the same rows, with the draft caches.
  virtual void observe(Backend& ops, const Step& step) const = 0;
  virtual void propose(Backend& ops, const DraftPass& pass) const = 0;
};

// Both choose by general.architecture. A drafter with no target can be checked but not run.
bool is_drafter(const Metadata& keys);
std::unique_ptr<Target> load_target(Loader& loader);
std::unique_ptr<Drafter> load_drafter(Loader& loader, const Target* target,
                                      const DraftOptions& options = {});

}  // namespace draftline
