// The layers of a block drafter.
#pragma once

#include <memory>

#include "model/draft_model.h"
#include "models/layers/layer_stack.h"

namespace draftline {

// Qwen3's, unless the file has Gemma 4's norms or DeepSeek-V4's streams. If `convolved_block` is
// set, sublayers are convolved along blocks of that many rows.
std::unique_ptr<LayerStack> load_draft_stack(Loader& loader, int convolved_block,
                                             const DraftOptions& options);

}  // namespace draftline
