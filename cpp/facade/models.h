// A target with its drafter: loading them, and choosing where their weights lie.
#pragma once

#include <optional>

#include "engine/fit.h"
#include "facade/draftline.h"
#include "model/mtp_head.h"

namespace draftline {

// Caches grow on demand, so a model need only leave room for this many tokens.
inline constexpr int kShortContext = 512;

// A target, and one kind of drafter or none.
struct LoadedModels {
  Loaded<Target> target, draft_model;
  Loaded<DraftModel> block_drafter;
  Loaded<MtpHead> mtp_head;
  Footprint footprint;
  Offloadable offloadable;  // of the target. A drafter is never offloaded.

  bool needs_checkpoints() const;
  // Valid while this lasts.
  BytesForLength bytes_needed(const Device& device) const;
};

struct ModelFiles {
  const GgufFile& target;
  const DrafterSource& drafter;
  KvType kv_type;

  LoadedModels dry_run(const Backend& backend, const Placement& placement) const;
  LoadedModels load(Backend& backend, const Placement& placement) const;

  // Offloads what it must to leave room for `context` tokens, or by default for a useful number.
  // If nothing makes the models fit, the result is the nearest miss.
  Placement place(Backend& backend, std::optional<int> context) const;
};

}  // namespace draftline
