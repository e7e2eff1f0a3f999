// DFlash: a small Qwen3 stack that fills in a block of mask tokens in one pass. Its context is not
// its own past rows, but keys and values projected from the target's residual streams.
//
// It is also the backbone of DFlash2, DSpark and Domino, which a file's tensors tell apart.
#pragma once

#include "model/draft_model.h"
#include "model/loader.h"

namespace draftline {

std::unique_ptr<DraftModel> load_dflash(Loader& loader, const Target* target,
                                        const DraftOptions& options);

}  // namespace draftline
