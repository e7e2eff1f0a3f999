// The mixture-of-experts sublayer, read from a file. MoeOps runs it, and needs no buffers.
#pragma once

#include "models/layers/layer.h"
#include "ops/moe.h"

namespace draftline {

struct MoeConfig {
  GluActivation gating;
  Scoring scoring = Scoring::Softmax;
  float scale = 1;     // of the routing weights
  int hashed_ids = 0;  // if set, hash routing: a table has the experts of this many token ids
  enum class Shared { None, Plain, Gated } shared = Shared::None;
  bool biased = false;  // the router and the routed experts have biases
};

// Whether the layer has a router.
bool has_moe(const BlockLoader& block);

// Reads the `<prefix>expert_*` keys and the layer's router and experts. `norm` is the one before
// the sublayer. The router uses it too, unless the file gives the router a scale of its own.
Moe load_moe(const BlockLoader& block, const RmsNorm& norm, const MoeConfig& config = {});

}  // namespace draftline
