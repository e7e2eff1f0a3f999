// Warpgroup MMA (wgmma), which only sm_90a has. Four warps issue one asynchronous MMA together:
// each supplies 16 rows of A from its registers, and the hardware reads B from shared memory once
// for all four. Fragments are as for mma_m16n8k16(), and on an H100 so are the result's bits.
#pragma once

#include "cuda/common/ptx.cuh"

namespace draftline::cuda {

inline constexpr int kWarpgroupWarps = 4;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#define DRAFTLINE_WGMMA(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kHasWgmma = false;
#define DRAFTLINE_WGMMA(...) __trap()
#endif

// Called by a warpgroup, to give up registers for the block's others or to take them.
template <int Registers>
__device__ __forceinline__ void setmaxnreg_dec() {
  DRAFTLINE_WGMMA("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void setmaxnreg_inc() {
  DRAFTLINE_WGMMA("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Describes an operand in shared memory, in the 128-byte swizzle. The two strides are PTX's leading
// and stride dimension byte offsets.
__device__ __forceinline__ uint64_t wgmma_descriptor(uint32_t shared, int leading_bytes,
                                                     int stride_bytes) {
  return (shared & 0x3ffff) / 16 | static_cast<uint64_t>(leading_bytes / 16) << 16 |
         static_cast<uint64_t>(stride_bytes / 16) << 32 | uint64_t{1} << 62;
}

// Must come between a write to an operand's registers and the wgmma that reads them.
__device__ __forceinline__ void wgmma_fence() {
  DRAFTLINE_WGMMA("wgmma.fence.sync.aligned;" :: : "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  DRAFTLINE_WGMMA("wgmma.commit_group.sync.aligned;" :: : "memory");
}

// Stops the compiler from moving an access to the accumulator across this point.
template <int N>
__device__ __forceinline__ void pin_registers(float (&c)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(c[i / 4][i % 4]));
}

// Waits for all committed wgmmas, after which their accumulator `c` may be read.
template <int N>
__device__ __forceinline__ void wgmma_wait(float (&c)[N][4]) {
  DRAFTLINE_WGMMA("wgmma.wait_group.sync.aligned 0;" :: : "memory");
  pin_registers(c);
}

#define DRAFTLINE_A_B "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
#define DRAFTLINE_N8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define DRAFTLINE_N32(n) \
  DRAFTLINE_N8(n), DRAFTLINE_N8((n) + 1), DRAFTLINE_N8((n) + 2), DRAFTLINE_N8((n) + 3)

// Each of these starts c[64xN] += a[64x16] * b[16xN], for the N that `c` has. In shared memory, b's
// k is contiguous, or its n if `Transposed`.
__device__ __forceinline__ void wgmma_mma_async([[maybe_unused]] float (&c)[4][4],
                                                [[maybe_unused]] uint4 a,
                                                [[maybe_unused]] uint64_t b) {
  DRAFTLINE_WGMMA(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
      "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;" : DRAFTLINE_N32(0) : DRAFTLINE_A_B);
}

template <bool Transposed = false>
__device__ __forceinline__ void wgmma_mma_async([[maybe_unused]] float (&c)[8][4],
                                                [[maybe_unused]] uint4 a,
                                                [[maybe_unused]] uint64_t b) {
  DRAFTLINE_WGMMA(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
      "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;" : DRAFTLINE_N32(0),
      DRAFTLINE_N32(4) : DRAFTLINE_A_B, "n"(Transposed ? 1 : 0));
}

// The same with a in shared memory too, where the k of both is contiguous.
__device__ __forceinline__ void wgmma_mma_async([[maybe_unused]] float (&c)[8][4],
                                                [[maybe_unused]] uint64_t a,
                                                [[maybe_unused]] uint64_t b) {
  DRAFTLINE_WGMMA(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
      "}, %32, %33, 1, 1, 1, 0, 0;" : DRAFTLINE_N32(0),
      DRAFTLINE_N32(4) : "l"(a), "l"(b));
}

template <bool Transposed = false>
__device__ __forceinline__ void wgmma_mma_async([[maybe_unused]] float (&c)[16][4],
                                                [[maybe_unused]] uint4 a,
                                                [[maybe_unused]] uint64_t b) {
  DRAFTLINE_WGMMA(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69;" : DRAFTLINE_N32(0),
      DRAFTLINE_N32(4), DRAFTLINE_N32(8), DRAFTLINE_N32(12) : DRAFTLINE_A_B,
      "n"(Transposed ? 1 : 0));
}

#undef DRAFTLINE_N32
#undef DRAFTLINE_N8
#undef DRAFTLINE_A_B
#undef DRAFTLINE_WGMMA

}  // namespace draftline::cuda
