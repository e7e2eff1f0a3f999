#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace draftline::cuda {

// Neither option changes a bit of any result.
struct Options {
  bool graphs = true;
  bool ampere_only = false;  // run as an sm_86 card must: 99 KB of shared memory, no overlap
};

// "" for the defaults, "eager" or "sm80".
Options options_named(const std::string& name);

// Empty if the first visible GPU can be used.
std::string unavailable_reason();

// Measures the bytes per second at which the GPU reads its memory.
double read_bandwidth();

std::unique_ptr<Backend> make_backend(const Options& options);

}  // namespace draftline::cuda
