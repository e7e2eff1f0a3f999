// A ring of stages in shared memory, filled by one producer warp and drained by the others. Each
// stage has a barrier that says it is full and one that says it is free, so no warp ever waits for
// the whole block. From sm_90 on the copy engine does the filling; before, the warp's lanes do.
#pragma once

#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

inline constexpr int kMaxStages = 16;
inline constexpr int kRingHeaderBytes = kMaxStages * 16;  // the barriers, before the stages

// A place in the ring, and the parity of the lap it is on.
struct Cursor {
  int stage = 0;
  uint32_t lap = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, lap ^= 1;
  }
};

// What one lane of the producer copies into every stage.
struct Flow {
  const std::byte* from;  // for the next stage
  uint32_t stride;        // from there to the one after
  int offset;             // from the start of shared memory, in the first stage
  int bytes;              // 0 if the lane has nothing to copy
  bool read_once;  // such data leaves L2 first; lanes that copy together may share one choice
};

class Ring {
 public:
  __device__ __forceinline__ Ring(const void* shared, [[maybe_unused]] bool copy_engine)
      : base_(held_shared_address(shared)) {
#if __CUDA_ARCH__ >= 900
    copy_engine_ = copy_engine;
#endif
  }

  // Called by the whole block. A producer that `gathers` says so here and to publish.
  __device__ __forceinline__ void open(int stages, int consumer_warps, bool gathers = false) const {
    // A warp sets up its barriers one after another, so the warps share them.
    if (is_leader()) {
#pragma unroll 1
      for (int stage = threadIdx.x / kWarp; stage < stages; stage += blockDim.x / kWarp) {
        init(full(stage), copy_engine_ ? 1 + (gathers ? kWarp : 0) : kWarp);
        init(free(stage), consumer_warps * kWarp);
      }
#if __CUDA_ARCH__ >= 900
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  // The producer warp calls await_free (after the first lap), expect, copy and publish.

  __device__ __forceinline__ void await_free(Cursor at) const { await(free(at.stage), at.lap ^ 1); }

  __device__ __forceinline__ void expect([[maybe_unused]] int stage,
                                         [[maybe_unused]] int bytes) const {
#if __CUDA_ARCH__ >= 900
    if (copy_engine_ && is_leader()) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(stage)),
                   "r"(bytes)
                   : "memory");
    }
#endif
  }

  // Copies the flows of the lanes that are `due`, and moves them on.
  __device__ __forceinline__ void copy(int stage, int stage_bytes, Flow& flow, bool due) const {
    const uint32_t to = base_ + flow.offset + stage * stage_bytes;
    due = due && flow.bytes > 0;
    if (copy_engine_) {
      if (due) copy_bulk(to, flow, full(stage));
    } else {
      for (unsigned lanes = __ballot_sync(kAllLanes, due); lanes != 0; lanes &= lanes - 1) {
        const auto its = [&](auto value) {
          return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1);
        };
        const auto* from =  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer
            reinterpret_cast<const std::byte*>(its(reinterpret_cast<uint64_t>(flow.from)));
        const uint32_t start = its(to);
        const int bytes = its(flow.bytes);
#pragma unroll 4
        for (int at = 16 * (threadIdx.x % kWarp); at < bytes; at += 16 * kWarp) {
          copy_async(start + at, from + at);
        }
      }
    }
    if (due) flow.from += flow.stride;
  }

  // Sixteen bytes of the lane's own choosing, or zeros. They are not among the bytes to expect.
  __device__ __forceinline__ void gather(int offset, const void* from, bool real) const {
    copy_async_or_zero(base_ + offset, from, real);
  }

  __device__ __forceinline__ void publish(int stage, bool gathers = false) const {
    if (copy_engine_ && !gathers) return;
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(stage)) : "memory");
  }

  // A consumer warp calls await_full and reads. It calls release if the stage is to be refilled.

  __device__ __forceinline__ void await_full(Cursor at) const { await(full(at.stage), at.lap); }

  __device__ __forceinline__ const std::byte* data(int offset) const {
    return static_cast<const std::byte*>(__cvta_shared_to_generic(base_ + offset));
  }

  __device__ __forceinline__ void release(int stage) const {
#if __CUDA_ARCH__ >= 900
    // A barrier does not order these reads against the copy engine's writes. Without the fence the
    // warp arrives with its last loads still queued, and the next slice can overtake them.
    if (copy_engine_) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(free(stage)) : "memory");
  }

 private:
  __device__ __forceinline__ static bool is_leader() { return threadIdx.x % kWarp == 0; }
  __device__ __forceinline__ uint32_t full(int stage) const { return base_ + 16 * stage; }
  __device__ __forceinline__ uint32_t free(int stage) const { return base_ + 16 * stage + 8; }

  __device__ __forceinline__ static void copy_bulk([[maybe_unused]] uint32_t to,
                                                   [[maybe_unused]] const Flow& flow,
                                                   [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    asm volatile(
#if __CUDA_ARCH__ >= 1000  // on sm_120, the other form is a call into the driver
        "cp.async.bulk.shared::cta"
#else
        "cp.async.bulk.shared::cluster"
#endif
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(flow.from), "r"(flow.bytes), "r"(barrier), "l"(flow.read_once ? first : normal)
        : "memory");
#endif
  }

  __device__ __forceinline__ static void init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ static void await(uint32_t barrier, uint32_t parity) {
    for (;;) {
      uint32_t done;
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
          "}"
#endif
          : "=r"(done)
          : "r"(barrier), "r"(parity)
          : "memory");
      if (done) return;
#if __CUDA_ARCH__ < 900
      __nanosleep(20);  // test_wait does not suspend, and spinning would starve the other warps
#endif
    }
  }

  uint32_t base_;
  bool copy_engine_ = false;
};

}  // namespace draftline::cuda
