// Gemma 3: Gemma 4's dense layers with heads of one size, and with no norm of the values.
#pragma once

#include "model/loader.h"
#include "model/target.h"

namespace draftline {

std::unique_ptr<Target> load_gemma3(Loader& loader, const std::string& prefix);

}  // namespace draftline
