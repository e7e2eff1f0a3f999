// The CUDA back end's entry points. Only the facade and the tests include this.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "ops/backend.h"

namespace draftline::cuda {

// No option changes a bit of any result.
struct Options {
  bool graphs = true;
  bool ampere_only = false;  // run as an sm_86 card must: 99 KB of shared memory, no TMA, no PDL
  size_t memory_limit = SIZE_MAX;  // on the bytes that the back end allocates
};

// "" for the defaults, "eager" or "sm80".
Options options_named(const std::string& name);

// What the kernels support and need. This works without a GPU.
const BackendTraits& traits();

// Why the first visible GPU cannot be used; empty if it can.
std::string unavailable_reason();

// Measures the bytes per second at which the GPU reads its memory.
double read_bandwidth();

std::unique_ptr<Backend> make_backend(const Options& options);

}  // namespace draftline::cuda
