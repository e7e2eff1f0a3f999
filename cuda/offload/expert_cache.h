// The GPU's cache of offloaded experts. It is filled by kernels, so a CUDA graph can hold a pass
// whose misses are not known until it runs.
#pragma once

#include <vector>

#include "cuda/common/layout.h"
#include "cuda/offload/prefetcher.h"
#include "cuda/offload/slot_table.h"
#include "ops/offload.h"

namespace draftline::cuda {

class SlotCache final : public ExpertCache {
 public:
  SlotCache(Stream& stream, const Experts& like, int layers, int slots);

  ExpertReads reads() override;

  // If a pass with this many token-expert assignments will want nearly all of a layer's experts,
  // copies all of them while the layer before still runs, and returns true.
  bool prefetch(const Experts& experts, int assignments);
  // Copies the experts whose `counts`, in GPU memory, are not zero.
  void fetch(const Experts& experts, const uint32_t* counts);

  // One of the experts' matrices, with slots in the place of experts. Its scales are not moved.
  WeightView view(const Experts& experts, const ExpertMatrix& matrix) const;
  // [expert]: its slot plus one.
  const int32_t* slots_of(const Experts& experts) const {
    return table_.slot_of + static_cast<size_t>(experts.cache_layer) * table_.experts;
  }

 private:
  void fill(const Experts& experts, const SlotRequest& request, cudaStream_t side);

  Stream& stream_;
  Prefetcher prefetcher_;
  Memory table_memory_;
  SlotTable table_{};
  std::vector<Memory> tiles_;  // for each distinct matrix: [K tile][slot][tile]
  int previous_layer_ = -1;
};

}  // namespace draftline::cuda
