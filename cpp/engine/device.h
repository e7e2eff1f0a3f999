#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace draftline {

struct DeviceOptions {
  std::string device = "auto";  // "cpu", "cuda", or "auto": CUDA if it can be used
  int threads = 0;              // of the CPU back end; 0 is all that the process may use
  // The CPU's instruction set, or on CUDA "sm80" (nothing newer than Ampere has) or "eager" (no
  // graphs). Empty is the fastest.
  std::string kernels;
};

// Why CUDA cannot be used; empty if it can.
std::string cuda_unavailable_reason();

std::unique_ptr<Backend> open_backend(const DeviceOptions& options);

// Measures the bytes per second at which the device reads its memory.
double read_bandwidth(const DeviceOptions& options);

}  // namespace draftline
