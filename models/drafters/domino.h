// Domino's head: a GRU reads the anchor and the drafts so far, and a small projector turns its
// state into a correction of the next draft's logits.
#pragma once

#include "models/drafters/draft_head.h"

namespace draftline {

inline constexpr int kDefaultPool = 2048;

// Corrected drafts come from the `pool` tokens that the backbone likes best anywhere among them.
// A pool of 0 is the whole vocabulary.
std::unique_ptr<DraftHead> load_domino(Loader& loader, const Backbone& backbone, int pool);

}  // namespace draftline
