// DFlash2's head. It keeps each draft's top-k tokens, scores every edge from one draft's to the
// next's, and follows the best edge from the anchor on: greedily, not by the best whole path.
#pragma once

#include "models/drafters/draft_head.h"

namespace draftline {

std::unique_ptr<DraftHead> load_selector(Loader& loader, const Backbone& backbone);

}  // namespace draftline
