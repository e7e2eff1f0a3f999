// Refuses files whose keys ask for arithmetic that would otherwise be left out in silence.
#pragma once

#include <string>

#include "gguf/metadata.h"

namespace draftline {

// A newer draftline format, or weights that need a fork of llama.cpp.
void refuse_extensions(const Metadata& keys);

// Call this once a target has loaded. It refuses each key that GGUF defines to change the logits,
// if the architecture did not read it and its value is not neutral.
void refuse_unread_keys(const Metadata& keys, const std::string& prefix, int context);

}  // namespace draftline
