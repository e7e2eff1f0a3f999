// DFlash: a small Qwen3 stack that fills in a block of mask tokens in one pass. Its context is not
// its own past rows, but keys and values projected from the target's residual streams.
#pragma once

#include "models/model.h"

namespace draftline {

std::unique_ptr<Drafter> load_dflash(Loader& loader, const Target* target);

}  // namespace draftline
