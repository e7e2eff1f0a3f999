// Finds out what fits in a device's free memory, before any of it is allocated.
#pragma once

#include <functional>
#include <string>

#include "ops/device.h"

namespace draftline {

// For messages.
std::string format_bytes(size_t bytes);

// The memory needed with a context of `length` tokens. It never falls as the length grows.
using BytesForLength = std::function<size_t(int length)>;

// What must stay free for CUDA graphs, which the driver allocates as they are captured.
inline size_t graph_reserve(const Device& device) {
  return device.captures_graphs() ? size_t{256} << 20 : 0;
}

// The longest context, up to `most`, that needs at most `bytes`; 0 if there is none.
int longest_context(size_t bytes, int most, const BytesForLength& needed);

// Throws unless `context` fits, saying what `subject` needs and which context would fit.
// The message ends with `advice`.
void check_fits(const Device& device, const std::string& subject, int context,
                const BytesForLength& needed, const std::string& advice = {});

}  // namespace draftline
