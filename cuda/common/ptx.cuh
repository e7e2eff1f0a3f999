// The PTX instructions that the kernels use, each under a name.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace draftline::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// Whether this is compiled for sm_90a, whose warpgroup instructions no other card has.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasGroups = true;
#else
inline constexpr bool kHasGroups = false;
#endif

// From sm_90 on, a kernel is launched while earlier ones still run, so that its launch and its
// first weight loads hide behind them. Every kernel calls release_next() at once, and every block
// calls await_previous() before it touches anything but weights and what the host wrote.
__device__ __forceinline__ void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pause(uint32_t clocks) {
  const auto now = [] { return static_cast<uint32_t>(clock()); };
  for (const uint32_t start = now(); now() - start < clocks;) {
  }
}

// __syncthreads() for the first `warps` warps alone.
__device__ __forceinline__ void meet(int warps) {
  asm volatile("bar.sync 1, %0;" ::"r"(warps * kWarp) : "memory");
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Called by a whole warp. The shuffle hides that this is a constant, which would be fetched anew,
// slowly, at each use.
__device__ __forceinline__ uint32_t held_shared_address(const void* pointer) {
  return __shfl_sync(kAllLanes, shared_address(pointer), 0);
}

__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Sixteen bytes from global to shared memory, past L1 and the registers.
__device__ __forceinline__ void copy_async(uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

__device__ __forceinline__ void copy_async_or_zero(uint32_t shared, const void* global, bool copy) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(copy ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `Pending` of this thread's committed groups of copies are unfinished.
template <int Pending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8x8 matrices of halves; lanes 8i to 8i + 7 give the row addresses of the ith.
__device__ __forceinline__ uint4 load_matrices(uint32_t shared) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared)
               : "memory");
  return m;
}

__device__ __forceinline__ uint4 load_matrices_transposed(uint32_t shared) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared)
               : "memory");
  return m;
}

// c[16x8] += a[16x16] * b[16x8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a: (row g, k 2t..), (row g + 8, k 2t..), (row g, k 2t + 8..), (row g + 8, k 2t + 8..)
//   b: (k 2t.., column g), (k 2t + 8.., column g)
//   c: (row g, column 2t), (row g, 2t + 1), (row g + 8, 2t), (row g + 8, 2t + 1)
__device__ __forceinline__ void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ uint32_t as_word(half2 pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ __forceinline__ half2 as_pair(uint32_t word) {
  return *reinterpret_cast<const half2*>(&word);
}

// Always finite, even from a NaN: a masked key's value is multiplied by zero, not skipped.
__device__ __forceinline__ half finite_half(float x) {
  return __float2half_rn(fminf(fmaxf(x, -65504.0F), 65504.0F));
}

// Two halves, with the largest finite one in place of an infinity.
__device__ __forceinline__ uint32_t saturated_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Combines `Lanes` neighbouring lanes in a fixed order; each of them gets the result.
template <int Lanes = kWarp, typename T, typename Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The same over a block. `slots` is shared memory, one per warp, and zero must be neutral.
template <typename T, typename Combine>
__device__ __forceinline__ T reduce_block(T value, T* slots, Combine combine) {
  const unsigned lane = threadIdx.x % kWarp;
  value = reduce_lanes(value, combine);
  if (lane == 0) slots[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / kWarp ? slots[lane] : T{0}, combine);
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

}  // namespace draftline::cuda
