// Inline PTX, one helper per instruction and named after it. They are documented at
// https://docs.nvidia.com/cuda/parallel-thread-execution/. TMA is in pipeline.cuh, and mbarriers
// and wgmma have headers of their own.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace draftline::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kFp16Overflow = 65520;  // the least magnitude that rounds to infinity

// Programmatic dependent launch (PDL), from sm_90 on: a kernel starts while earlier ones still run,
// which hides its launch and its first weight loads. Most kernels let their successor launch at
// once. Every block waits before it touches anything but weights and what the host uploaded.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when all earlier kernels have ended and their writes are visible.
__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Called by a whole warp. Returns `value`, and makes sure that it has been computed by this point.
// The compiler would otherwise put that off until its first use, after the PDL wait, where every
// instruction adds to the time of a pass. It cannot see through a shuffle from a lane to itself.
template <typename T>
__device__ __forceinline__ T computed_now(T value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x);
}

template <typename T>
__device__ __forceinline__ T* computed_now(T* global) {
  return static_cast<T*>(__cvta_global_to_generic(computed_now(__cvta_generic_to_global(global))));
}

// A named barrier: __syncthreads() for `warps` of the block's warps.
template <int Barrier>
__device__ __forceinline__ void bar_sync(int warps) {
  asm volatile("bar.sync %0, %1;" ::"n"(Barrier), "r"(warps * kWarp) : "memory");
}

// __syncthreads() for the threads of a cluster that have not exited, from sm_90 on.
__device__ __forceinline__ void barrier_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of the cluster's block number `rank`.
template <typename T>
__device__ __forceinline__ T* mapa(T* shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

__device__ __forceinline__ int64_t globaltimer() {
  int64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
  return nanoseconds;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// shared_address(), kept in a register. Called by a whole warp. Without the shuffle the compiler
// sees a constant, and reads it again from a slow special register at each use.
__device__ __forceinline__ uint32_t uniform_shared_address(const void* pointer) {
  return __shfl_sync(kAllLanes, shared_address(pointer), 0);
}

// A predicated store. With an `if`, the compiler branches around the value's arithmetic too, and
// then overlaps none of it with that of the next store.
__device__ __forceinline__ void store_if(bool wanted, uint16_t* global, uint16_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(int{wanted}),
      "l"(global), "h"(value));
}

__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Copies 16 bytes from global to shared memory, bypassing L1 and the registers.
__device__ __forceinline__ void cp_async(uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

// Copies one value of 4 or 8 bytes.
template <typename T>
__device__ __forceinline__ void cp_async_value(T& shared, const T& global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(&shared)),
               "l"(&global), "n"(sizeof(T))
               : "memory");
}

// cp_async() that reads only the first `bytes`, and writes zeros for the rest.
__device__ __forceinline__ void cp_async_zfill(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Loads four 8x8 fp16 matrices. Lanes 8i to 8i + 7 give the row addresses of matrix i.
__device__ __forceinline__ uint4 ldmatrix_x4(uint32_t shared) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared)
               : "memory");
  return m;
}

__device__ __forceinline__ uint4 ldmatrix_x4_trans(uint32_t shared) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared)
               : "memory");
  return m;
}

// c[16x8] += a[16x16] * b[16x8], with fp16 operands and an fp32 accumulator. With g = lane / 4 and
// t = lane % 4, a lane's fragments are
//   a: (row g, k 2t..), (row g + 8, k 2t..), (row g, k 2t + 8..), (row g + 8, k 2t + 8..)
//   b: (k 2t.., column g), (k 2t + 8.., column g)
//   c: (row g, column 2t), (row g, 2t + 1), (row g + 8, 2t), (row g + 8, 2t + 1)
__device__ __forceinline__ void mma_m16n8k16(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ __forceinline__ float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float sqrt_approx(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float rcp_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float sigmoid_approx(float x) {
  return rcp_approx(1 + ex2_approx(-kLog2E * x));
}

// Selects four of eight bytes. Unlike __byte_perm(), it keeps the hardware's rule that a selector
// with its top bit set gives the selected byte's sign in all eight bits.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

__device__ __forceinline__ uint32_t as_word(half2 pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ __forceinline__ half2 as_pair(uint32_t word) {
  return *reinterpret_cast<const half2*>(&word);
}

// Rounds two floats to fp16. Overflow gives an infinity, which later reaches the logits.
__device__ __forceinline__ uint32_t pack_fp16(float low, float high) {
  return as_word(__floats2half2_rn(low, high));
}

}  // namespace draftline::cuda
