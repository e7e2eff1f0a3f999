// The CPU back end's entry points.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace draftline::cpu {

struct Options {
  int threads = 0;  // 0: the cores that affinity and container limits allow
  std::string isa;  // one of available_isas(); empty: the best
};

// The instruction sets that this build has and this processor runs, best first, "portable" last.
std::vector<std::string> available_isas();

// Measures the bytes per second at which that many threads (0: the default) read memory.
double read_bandwidth(int threads);

const BackendTraits& traits();
std::unique_ptr<Backend> make_backend(const Options& options);

}  // namespace draftline::cpu
