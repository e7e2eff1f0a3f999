// A multistage pipeline in shared memory: a producer warp fills the stages, and consumer warps
// read them. Each stage has a "full" and an "empty" mbarrier, so no warp waits for the whole block.
// From sm_90 on the producer copies with TMA (cp.async.bulk); before that, with cp.async. One warp
// cannot issue that fast enough for an A100, so several producers may share each copy.
#pragma once

#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

inline constexpr int kMaxStages = 16;
inline constexpr int kBarrierBytes = (kMaxStages + 1) * 16;  // at the start of shared memory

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

  // Called by the whole block. A producer that calls gather() sets `gathers` here and in commit().
  __device__ __forceinline__ void init(int stages, int consumer_warps, bool gathers = false) const {
    // mbarrier.init is serial within a warp, so the warps share the stages.
    if (is_leader()) {
#pragma unroll 1
      for (int stage = threadIdx.x / kWarp; stage < stages; stage += blockDim.x / kWarp) {
        mbarrier_init(full(stage), tma_ ? 1 + (gathers ? kWarp : 0) : producers_ * kWarp);
        mbarrier_init(empty(stage), consumer_warps * kWarp);
      }
      if (threadIdx.x + kWarp == blockDim.x) mbarrier_init(epilogue(), kWarp);
      fence_proxy_async();
    }
    __syncthreads();
  }

  // For each stage the producer warp calls wait_empty (but not on the first trip), expect_tx, copy
  // or gather, and commit. It calls finish before it exits.

  __device__ __forceinline__ void wait_empty(PipelineState at) const {
    mbarrier_wait(empty(at.stage), at.phase ^ 1);
  }

  // `bytes` is what copy() will bring to the stage, over all lanes.
  __device__ __forceinline__ void expect_tx([[maybe_unused]] int stage,
                                            [[maybe_unused]] int bytes) const {
#if __CUDA_ARCH__ >= 900
    if (tma_ && is_leader()) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(stage)),
                   "r"(bytes)
                   : "memory");
    }
#endif
  }

  // Starts the copies of the `active` lanes, and points them at their next bytes.
  __device__ __forceinline__ void copy(int stage, int stage_bytes, StageCopy& own,
                                       bool active) const {
    const uint32_t to = base_ + own.offset + stage * stage_bytes;
    active = active && own.bytes > 0;
    if (tma_) {
      if (active) cp_async_bulk(to, own, full(stage));
    } else {
      // All the producers' lanes share each lane's copy in turn.
      for (unsigned lanes = __ballot_sync(kAllLanes, active); lanes != 0; lanes &= lanes - 1) {
        const auto broadcast = [&](auto value) {
          return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1);
        };
        const auto* from =  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer
            reinterpret_cast<const std::byte*>(broadcast(reinterpret_cast<uint64_t>(own.from)));
        const uint32_t start = broadcast(to);
        const int bytes = broadcast(own.bytes);
#pragma unroll 4
        for (int at = 16 * (own_producer_ * kWarp + threadIdx.x % kWarp); at < bytes;
             at += 16 * kWarp * producers_) {
          cp_async(start + at, from + at);
        }
      }
    }
    if (active) own.from += own.stride;
  }

  // Copies 16 bytes from any address, or writes zeros if they are not `valid`.
  __device__ __forceinline__ void gather(int offset, const void* from, bool valid) const {
    cp_async_zfill(base_ + offset, from, valid);
  }

  __device__ __forceinline__ void commit(int stage, bool gathers = false) const {
    if (tma_ && !gathers) return;
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(stage)) : "memory");
  }

  // PTX does not say what becomes of a cp.async whose thread has exited.
  __device__ __forceinline__ static void finish() { cp_async_wait_all(); }

  // A consumer warp calls wait_full and reads. It calls release if the stage will be refilled.

  __device__ __forceinline__ void wait_full(PipelineState at) const {
    mbarrier_wait(full(at.stage), at.phase);
  }

  __device__ __forceinline__ const std::byte* data(int offset) const {
    return static_cast<const std::byte*>(__cvta_shared_to_generic(base_ + offset));
  }

  __device__ __forceinline__ void release(int stage) const {
    // An mbarrier does not order this warp's reads against TMA's writes. Without the fence the warp
    // can arrive with loads still queued, and the refill can overtake them.
    if (tma_) fence_proxy_async();
    mbarrier_arrive(empty(stage));
  }

  // One producer warp may leave data in shared memory for the consumers' epilogue. With an mbarrier
  // of its own for that, the consumers need not wait for one another.
  __device__ __forceinline__ void publish_epilogue_data() const { mbarrier_arrive(epilogue()); }
  __device__ __forceinline__ void wait_epilogue_data() const { mbarrier_wait(epilogue(), 0); }

 private:
  __device__ __forceinline__ uint32_t epilogue() const { return full(kMaxStages); }
  __device__ __forceinline__ static bool is_leader() { return threadIdx.x % kWarp == 0; }
  __device__ __forceinline__ uint32_t full(int stage) const { return base_ + 16 * stage; }
  __device__ __forceinline__ uint32_t empty(int stage) const { return base_ + 16 * stage + 8; }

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

  __device__ __forceinline__ static void mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ static void mbarrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  __device__ __forceinline__ static void mbarrier_wait(uint32_t barrier, uint32_t phase) {
    for (;;) {
      uint32_t done;
      asm volatile(
          "{ .reg .pred p; "
#if __CUDA_ARCH__ >= 900
          "mbarrier.try_wait"
#else
          "mbarrier.test_wait"
#endif
          ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(barrier), "r"(phase)
          : "memory");
      if (done) return;
#if __CUDA_ARCH__ < 900
      __nanosleep(20);  // test_wait does not suspend, and spinning would starve the other warps
#endif
    }
  }

  uint32_t base_;
  int own_producer_, producers_;
  bool tma_ = false;
};

}  // namespace draftline::cuda
