// Multi-token prediction heads.
//
// Qwen3.5's is one more attention layer of the target's kind, with a KV cache of its own. It lies
// in the target's file after the last layer, or in a "sidecar" file without the target's layers.
// Gemma 4's "assistant" is a file of narrow Gemma 4 layers that attend to the target's KV cache.
#pragma once

#include <memory>

#include "model/draft_model.h"
#include "model/loader.h"
#include "model/mtp_head.h"

namespace draftline {

bool is_gemma4_assistant(const Metadata& keys);
bool holds_mtp_head(const TensorReader& file);
// A head with no target can be checked but not run.
std::unique_ptr<MtpHead> load_mtp(Loader& loader, const Target* target,
                                  const DraftOptions& options);

}  // namespace draftline
