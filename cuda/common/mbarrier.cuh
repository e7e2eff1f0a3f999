// The PTX instructions for mbarriers, each of which is given by its address in shared memory.
#pragma once

#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase wait for `bytes` of asynchronous writes too. From sm_90 on.
__device__ __forceinline__ void mbarrier_arrive_expect_tx([[maybe_unused]] uint32_t barrier,
                                                          [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
#endif
}

__device__ __forceinline__ void mbarrier_expect_tx([[maybe_unused]] uint32_t barrier,
                                                   [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
#endif
}

// Arrives once this thread's earlier cp.asyncs have ended.
__device__ __forceinline__ void cp_async_mbarrier_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Whether the phase of this parity has ended.
__device__ __forceinline__ bool mbarrier_test_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  for (uint32_t done = 0; !done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  }
#else
  // Unlike try_wait it does not suspend the warp, and spinning would starve the others.
  while (!mbarrier_test_wait(barrier, parity)) __nanosleep(20);
#endif
}

// Writes to `shared` in the cluster's block number `rank`, and counts the bytes at that block's
// `barrier`. Both addresses are given as in this block. From sm_90 on.
__device__ __forceinline__ void st_async([[maybe_unused]] int rank,
                                         [[maybe_unused]] uint32_t shared,
                                         [[maybe_unused]] float2 value,
                                         [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .u32 to, counter; mapa.shared::cluster.u32 to, %1, %0;"
      "mapa.shared::cluster.u32 counter, %2, %0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [counter]; }" ::
          "r"(rank),
      "r"(shared), "r"(barrier), "f"(value.x), "f"(value.y)
      : "memory");
#endif
}

}  // namespace draftline::cuda
