// DSpark's heads: a low-rank bias on each draft's logits from the token before it, and the chance
// that the draft will be accepted.
#pragma once

#include "models/drafters/draft_head.h"

namespace draftline {

std::unique_ptr<DraftHead> load_dspark(Loader& loader, const Backbone& backbone);

}  // namespace draftline
