// A multistage pipeline in shared memory: producer warps fill the stages, and consumer warps read
// them. Each stage has "full" and "empty" mbarriers, so no warp waits for the whole block. Its
// weights and its rows of activations have a full mbarrier each, since under PDL the weights come
// long before the rows exist.
//
// From sm_90 on, producers copy with TMA (cp.async.bulk); before that, with cp.async. One warp
// cannot issue that fast enough for an A100, so several producers may share each copy.
#pragma once

#include "cuda/common/mbarrier.cuh"

namespace draftline::cuda {

inline constexpr int kMaxStages = 16;
inline constexpr int kBarrierBytes = (3 * kMaxStages + 2) * 8;  // at the start of shared memory

// Orders this thread's shared-memory accesses against those of TMA and wgmma.
__device__ __forceinline__ void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A stage's index, and the mbarrier phase of the current trip around the stages.
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// The contiguous bytes that one lane of the producer copies into every stage.
struct StageCopy {
  const std::byte* from;  // for the next stage
  uint32_t stride;        // from there to the bytes for the stage after it
  int offset;             // from the start of shared memory, in stage 0
  int bytes;              // 0 if the lane has nothing to copy
  bool evict_first;       // the L2 policy for data that is read once
};

class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const void* shared, [[maybe_unused]] bool tma,
                                      int own_producer = 0, int producers = 1)
      : base_(uniform_shared_address(shared)), own_producer_(own_producer), producers_(producers) {
#if __CUDA_ARCH__ >= 900
    tma_ = tma;
#endif
  }

  __device__ __forceinline__ bool uses_tma() const { return tma_; }

  // Called by all warps but those that call wait_for_init(). The block's first `consumer_warps`
  // share the work, since mbarrier.init is serial within a warp. `gathering_warps` is set if the
  // rows come by gather().
  __device__ __forceinline__ void init(int warp, int consumer_warps, int stages,
                                       int gathering_warps = 0) const {
    if (is_leader() && warp < consumer_warps) {
      const int copy_arrivals = tma_ ? 1 : producers_ * kWarp;
#pragma unroll 1
      for (int stage = warp; stage < stages; stage += consumer_warps) {
        mbarrier_init(weights_full(stage), copy_arrivals);
        mbarrier_init(rows_full(stage),
                      gathering_warps > 0 ? gathering_warps * kWarp : copy_arrivals);
        mbarrier_init(empty(stage), consumer_warps * kWarp);
      }
      if (warp + 1 == consumer_warps) mbarrier_init(epilogue(), kWarp);
      fence_proxy_async();
    }
    wait_for_init();
  }

  __device__ __forceinline__ static void wait_for_init() {
    __syncwarp();
    bar_sync<0>(blockDim.x / kWarp);
  }

  // For each stage a producer calls wait_empty, but not on the first trip, and then starts its
  // copies. If any of them used cp.async, it calls finish before it exits.

  __device__ __forceinline__ void wait_empty(PipelineState at) const {
    mbarrier_wait(empty(at.stage), at.phase ^ 1);
  }

  // Called by a warp, whose lanes copy `bytes` in all. Points each lane at its next bytes.
  __device__ __forceinline__ void copy_weights(int stage, int stage_bytes, StageCopy& own,
                                               int bytes) const {
    const uint32_t to = base_ + own.offset + stage * stage_bytes;
    if (tma_) {
      if (is_leader()) mbarrier_arrive_expect_tx(weights_full(stage), bytes);
      if (own.bytes > 0) cp_async_bulk(to, own, weights_full(stage));
    } else {
      // All the producers' lanes share each lane's copy in turn.
      for (unsigned lanes = __ballot_sync(kAllLanes, own.bytes > 0); lanes != 0;
           lanes &= lanes - 1) {
        const auto broadcast = [&](auto value) {
          return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1);
        };
        const auto* from =  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer
            reinterpret_cast<const std::byte*>(broadcast(reinterpret_cast<uint64_t>(own.from)));
        share_copy(broadcast(to), from, broadcast(own.bytes));
      }
      cp_async_mbarrier_arrive(weights_full(stage));
    }
    own.from += own.stride;
  }

  // With TMA it is called by one lane, and otherwise by all the producers' lanes.
  __device__ __forceinline__ void copy_rows(int stage, int stage_bytes,
                                            const StageCopy& rows) const {
    const uint32_t to = base_ + rows.offset + stage * stage_bytes;
    if (tma_) {
      mbarrier_arrive_expect_tx(rows_full(stage), rows.bytes);
      cp_async_bulk(to, rows, rows_full(stage));
    } else {
      share_copy(to, rows.from, rows.bytes);
      commit_rows(stage);
    }
  }

  // With TMA, adds a lookup table to the first stage's weights. Called by lane 0, before those.
  __device__ __forceinline__ void copy_table(const StageCopy& table) const {
    mbarrier_expect_tx(weights_full(0), table.bytes);
    cp_async_bulk(base_ + table.offset, table, weights_full(0));
  }

  // Copies up to 16 bytes from any address, and pads them with zeros.
  __device__ __forceinline__ void gather(int offset, const void* from, int bytes) const {
    cp_async_zfill(base_ + offset, from, bytes);
  }

  // Called by a warp after a stage's gathers.
  __device__ __forceinline__ void commit_rows(int stage) const {
    cp_async_mbarrier_arrive(rows_full(stage));
  }

  // PTX does not say what becomes of a cp.async whose thread has exited.
  __device__ __forceinline__ static void finish() { cp_async_wait_all(); }

  // A consumer warp calls wait_full, unless is_full, and reads. It calls release if the stage will
  // be refilled.

  __device__ __forceinline__ bool is_full(PipelineState at) const {
    const bool weights = mbarrier_test_wait(weights_full(at.stage), at.phase);
    return mbarrier_test_wait(rows_full(at.stage), at.phase) & weights;
  }

  __device__ __forceinline__ void wait_full(PipelineState at) const {
    wait_weights(at), wait_rows(at);
  }
  __device__ __forceinline__ void wait_weights(PipelineState at) const {
    mbarrier_wait(weights_full(at.stage), at.phase);
  }
  __device__ __forceinline__ void wait_rows(PipelineState at) const {
    mbarrier_wait(rows_full(at.stage), at.phase);
  }

  __device__ __forceinline__ const std::byte* data(int offset) const {
    return static_cast<const std::byte*>(__cvta_shared_to_generic(base_ + offset));
  }

  __device__ __forceinline__ void release(int stage) const {
    // An mbarrier does not order this warp's reads against TMA's writes. Without the fence the warp
    // can arrive with loads still queued, and the refill can overtake them.
    fence_proxy_async();
    mbarrier_arrive(empty(stage));
  }

  // One producer warp may leave data in shared memory for the consumers' epilogue. With an mbarrier
  // of its own for that, the consumers need not wait for one another.
  __device__ __forceinline__ void publish_epilogue_data() const { mbarrier_arrive(epilogue()); }
  __device__ __forceinline__ void wait_epilogue_data() const { mbarrier_wait(epilogue(), 0); }

 private:
  __device__ __forceinline__ static bool is_leader() { return threadIdx.x % kWarp == 0; }
  __device__ __forceinline__ uint32_t weights_full(int stage) const { return base_ + 24 * stage; }
  __device__ __forceinline__ uint32_t rows_full(int stage) const { return weights_full(stage) + 8; }
  __device__ __forceinline__ uint32_t empty(int stage) const { return weights_full(stage) + 16; }
  __device__ __forceinline__ uint32_t epilogue() const { return weights_full(kMaxStages); }

  __device__ __forceinline__ void share_copy(uint32_t to, const std::byte* from, int bytes) const {
#pragma unroll 4
    for (int at = 16 * (own_producer_ * kWarp + threadIdx.x % kWarp); at < bytes;
         at += 16 * kWarp * producers_)
      cp_async(to + at, from + at);
  }

  __device__ __forceinline__ static void cp_async_bulk([[maybe_unused]] uint32_t to,
                                                       [[maybe_unused]] const StageCopy& own,
                                                       [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    asm volatile(
// On sm_120 the shared::cluster form is a call into the driver, which reserves gigabytes. Such a
// card may run our compute_90 PTX, so every toolkit that knows shared::cta uses it everywhere.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
        "cp.async.bulk.shared::cta"
#else
        "cp.async.bulk.shared::cluster"
#endif
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(own.from), "r"(own.bytes), "r"(barrier), "l"(own.evict_first ? first : normal)
        : "memory");
#endif
  }

  uint32_t base_;
  int own_producer_, producers_;
  bool tma_ = false;
};

}  // namespace draftline::cuda
