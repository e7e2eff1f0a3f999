// How the scheduler warp of a grouped matmul tells the block's other warps what to multiply next.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/moe/routing.h"

namespace draftline::cuda {

// One group of rows times some of its expert's tiles.
struct ExpertTask {
  // The first part, which is all that it takes to request the weights.
  struct alignas(16) Tiles {
    int rows;  // 0 if there are no more tasks
    int set;   // see ExpertsArguments::sets
    int expert;
    int place;       // of the expert's tiles: its slot in an expert cache, or else its number
    int first_tile;  // within the expert
    int count;       // of each matrix
    bool read_once;  // whether this is the expert's only group
  } tiles;

  // The second part, by row.
  Assignment assignments[kWarp];
  float in_scales[kWarp];
  float out_factors[kWarp];  // the row's scale if gated, and otherwise its routing weight
};

// A ring of tasks in shared memory, with an mbarrier for each of the two parts and one that says
// that all readers are done. Each warp has its own cursor.
class TaskQueue {
 public:
  // Deep enough for the weights of short tasks to be requested several ahead.
  static constexpr int kDepth = 4;
  enum Barrier { kTiles, kRows, kDone, kBarriers };

  struct Storage {
    ExpertTask tasks[kDepth];
    uint64_t barriers[kDepth][kBarriers];
  };

  __device__ __forceinline__ explicit TaskQueue(Storage& storage) : storage_(storage) {}

  // Called by the scheduler warp, before the block's first barrier.
  __device__ __forceinline__ void init(int reader_warps) const {
    const int i = threadIdx.x % kWarp;
    if (i >= kDepth * kBarriers) return;
    mbarrier_init(shared_address(&storage_.barriers[i / kBarriers][i % kBarriers]),
                  i % kBarriers == kDone ? reader_warps * kWarp : kWarp);
  }

  __device__ __forceinline__ ExpertTask& task() const { return storage_.tasks[count_ % kDepth]; }

  // The scheduler calls wait_for_room(), then publish() after each part, then advance().
  __device__ __forceinline__ void wait_for_room() const {
    if (count_ >= kDepth) mbarrier_wait(barrier(kDone), phase() ^ 1);
  }
  __device__ __forceinline__ void publish(Barrier part) const { mbarrier_arrive(barrier(part)); }
  __device__ __forceinline__ void advance() { ++count_; }

  // A reader calls next() until that has no rows, wait_for_rows() if it needs them, and pop().
  __device__ __forceinline__ ExpertTask::Tiles next() const {
    mbarrier_wait(barrier(kTiles), phase());
    return task().tiles;
  }
  __device__ __forceinline__ void wait_for_rows() const { mbarrier_wait(barrier(kRows), phase()); }
  __device__ __forceinline__ void pop() { mbarrier_arrive(barrier(kDone)), advance(); }

 private:
  __device__ __forceinline__ uint32_t phase() const { return count_ / kDepth % 2; }
  __device__ __forceinline__ uint32_t barrier(Barrier which) const {
    return shared_address(&storage_.barriers[count_ % kDepth][which]);
  }

  Storage& storage_;
  unsigned count_ = 0;
};

}  // namespace draftline::cuda
