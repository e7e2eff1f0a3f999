// The mixture-of-experts sublayer, read from a file. ExpertOps runs it, and needs no buffers.
#pragma once

#include <string>

#include "model/loader.h"
#include "ops/moe.h"

namespace draftline {

struct MoeConfig {
  GluActivation gating;
  Scoring scoring = Scoring::Softmax;
  float scale = 1;     // of the chosen experts' weights
  int hashed_ids = 0;  // if set, a table chooses for each of this many token ids
  enum class Shared { None, Plain, Gated } shared = Shared::None;
};

// Whether the layer whose tensors begin with `block`, such as "blk.3.", has a router.
bool has_moe(const Loader& loader, const std::string& block);

// Reads the `<prefix>expert_*` keys and the layer's router and experts. `norm` is the one before
// the sublayer. The router uses it too, unless the file gives the router a scale of its own.
Moe load_moe(Loader& loader, const std::string& prefix, const std::string& block, int width,
             const RmsNorm& norm, const MoeConfig& style = {});

}  // namespace draftline
