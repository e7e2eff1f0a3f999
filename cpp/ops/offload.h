// The optional ops of a GPU whose memory does not hold the model. Offloaded weights lie in host
// memory, already repacked, and are copied to the GPU as ops need them. The same kernels then read
// the same bytes, so no result depends on where a weight lies.
#pragma once

#include <cstdint>
#include <memory>

#include "ops/moe.h"

namespace draftline {

// How often passes have wanted an offloaded expert, and how often it then had to be copied.
struct ExpertReads {
  int64_t reads = 0;
  int64_t misses = 0;
};

// Slots in GPU memory for the experts that were used lately. Its layers share them, so their
// experts must have the same shapes and types.
class ExpertCache {
 public:
  virtual ~ExpertCache() = default;
  // Waits for the ops called so far.
  virtual ExpertReads reads() = 0;
};

class OffloadOps {
 public:
  virtual ~OffloadOps() = default;

  // How many more bytes of host memory weights could take now.
  virtual size_t free_host_memory() const = 0;

  // As Backend::load. A matmul streams such a weight, and an embedding lookup reads it in place.
  // Stacked experts must go through an ExpertCache.
  virtual std::unique_ptr<Weight> load_to_host(const Tensor& matrix) = 0;

  // An empty cache for `layers` layers with experts like these. `slots` is at least their count.
  virtual std::unique_ptr<ExpertCache> expert_cache(const Experts& like, int layers, int slots) = 0;
};

}  // namespace draftline
