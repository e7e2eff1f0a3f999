#pragma once

#include <string>

#include "models/loader.h"

namespace draftline {

// Reads the `<prefix>rope.*` keys and the rope_freqs tensor: plain, linear, YaRN or Llama 3.
Rope load_rope(Loader& loader, const std::string& prefix, int head_size, bool adjacent);

}  // namespace draftline
