// What the engine knows of targets and drafters.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "models/loader.h"
#include "ops/backend.h"

namespace draftline {

inline constexpr int kMaxContext = 1 << 24;  // positions must be exact as floats
inline constexpr int kMaxDrafts = 63;        // in one cycle

// The residual streams that a drafter reads, copied side by side during the target's pass.
struct Taps {
  std::vector<int> depths;  // 0 is the embedding, n the stream after n layers
  float scale = 1;
  Activations* out = nullptr;
};

struct ModelShape {
  int layers = 0;
  int width = 0;
  int vocabulary = 0;  // 0 for a drafter, which uses its target's
  int context = 0;
  std::vector<Attention> cache;  // the state it needs, layer by layer
};

class Target {
 public:
  virtual ~Target() = default;
  virtual const ModelShape& shape() const = 0;
  virtual const Weight* embedding() const = 0;
  virtual const Weight* head() const = 0;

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
};

class Drafter {
 public:
  virtual ~Drafter() = default;
  virtual const ModelShape& shape() const = 0;
  virtual const Taps& taps() const = 0;
  virtual int block_size() const = 0;
  virtual int max_drafts() const = 0;
  virtual int32_t mask_token() const = 0;

  // Caches what the target's last pass tapped. `step` has the same rows, with the draft caches.
  virtual void observe(Backend& ops, const Step& step) const = 0;
  virtual void propose(Backend& ops, const DraftPass& pass) const = 0;
};

// Both choose by general.architecture. A drafter with no target can be checked but not run.
bool is_drafter(const Metadata& keys);
std::unique_ptr<Target> load_target(Loader& loader);
std::unique_ptr<Drafter> load_drafter(Loader& loader, const Target* target);

}  // namespace draftline
