// Qwen3.5 and its successors: gated attention in a few layers, and Gated DeltaNet in the rest.
#pragma once

#include "model/loader.h"
#include "model/target.h"

namespace draftline {

std::unique_ptr<Target> load_qwen35(Loader& loader, const std::string& prefix);

}  // namespace draftline
