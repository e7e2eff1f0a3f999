// Chooses the weights that stay in host memory when a model does not fit the GPU's.
// docs/offloading.md gives the reasons.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "ops/batch.h"

namespace draftline {

// The weights that could be offloaded, as a dry run finds them, in the order of their use.
struct Offloadable {
  struct Matrix {
    std::string name;
    size_t bytes;
  };
  struct ExpertLayer {
    std::vector<std::string> names;  // of its stacked matrices
    std::string kind;  // equal for layers whose experts have the same shapes and types
    int experts;
    size_t expert_bytes;
  };

  std::vector<Matrix> tables;  // of which a pass reads one row for each token
  std::vector<ExpertLayer> expert_layers;
  std::vector<Matrix> matrices;  // that every pass reads whole
};

// What is offloaded, in bytes.
struct Offloaded {
  size_t tables = 0;
  size_t experts = 0;
  size_t cached_experts = 0;  // the part of `experts` that the GPU has slots for
  size_t matrices = 0;
  size_t stream_buffers = 0;  // on the GPU, for `matrices`
  int resident_context = 0;   // the longest with which nothing would be offloaded

  size_t in_host_memory() const { return tables + experts + matrices; }
  bool slows_decoding() const { return experts + matrices > 0; }
};

struct Placement {
  struct Cache {
    int layers = 0;
    int slots = 0;
  };

  int max_rows = kMaxRows;              // in one pass
  std::set<std::string> in_host;        // the names of tensors
  std::map<std::string, Cache> caches;  // by the kind of their layers
  Offloaded bytes;
};

// Frees `excess` bytes of GPU memory at the least cost in speed, or else as many as can be freed.
// It takes more than `host_bytes` of host memory only if it must.
Placement offload(const Offloadable& weights, size_t excess, size_t host_bytes);

}  // namespace draftline
