// The layers of a block drafter.
#pragma once

#include "models/decoder.h"

namespace draftline {

// Qwen3's, or Gemma 4's if the file has their norms. If `convolved_block` is set, sublayers are
// convolved along blocks of that many rows.
Decoder load_draft_stack(Loader& loader, int convolved_block);

}  // namespace draftline
