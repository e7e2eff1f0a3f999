// The producer's side of a matmul's pipeline, for the weights.
#pragma once

#include <algorithm>
#include <climits>

#include "cuda/common/pipeline.cuh"

namespace draftline::cuda {

// Requests a block's weights in order, with at most `window` stages of them in flight. Memory
// serves requests in order, so any more than keep it busy would only delay all other loads, such as
// those of the small kernel that a matmul is waiting for.
class WeightStream {
 public:
  __device__ __forceinline__ WeightStream(int stages, int stage_bytes, int window)
      : stages_(stages), stage_bytes_(stage_bytes), window_(window) {}

  // Called by a warp, to say where the next K tiles come from.
  __device__ __forceinline__ void start(const StageCopy& own) {
    own_ = own;
    bytes_ = __reduce_add_sync(kAllLanes, own.bytes);
  }

  // Called by a warp for each K tile in turn. Returns its stage.
  __device__ __forceinline__ int request(const Pipeline& pipeline) {
    if (requested_ >= window_) pipeline.wait_weights(oldest_), oldest_.advance(stages_);
    if (requested_++ >= stages_) pipeline.wait_empty(next_);
    const int stage = next_.stage;
    pipeline.copy_weights(stage, stage_bytes_, own_, bytes_);
    next_.advance(stages_);
    __syncwarp();  // a lane that lagged by two phases would wait for ever
    return stage;
  }

 private:
  int stages_, stage_bytes_, window_;
  StageCopy own_{};
  int bytes_ = 0, requested_ = 0;
  PipelineState next_, oldest_;
};

inline constexpr int kNoWindow = INT_MAX;

// The window that keeps about `bytes` in flight.
inline int window_for(int bytes, int stage_weight_bytes, int stages) {
  return std::clamp((bytes + stage_weight_bytes / 2) / stage_weight_bytes, std::min(2, stages),
                    stages);
}

}  // namespace draftline::cuda
