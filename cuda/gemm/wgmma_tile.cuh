// A warp's share of a product of many rows, on sm_90a. Four warps issue each tensor-core step
// together, and the hardware reads the rows from shared memory once for all four. The steps and
// their order are those of tiles.cuh, and so are the bits.
#pragma once

#include "cuda/gemm/mma_tile.cuh"

namespace draftline::cuda {

inline constexpr int kGroupWarps = 4;

template <int Octets>
struct GroupShape : WarpShape<1, Octets> {
  static constexpr bool kGrouped = true;
  static constexpr int kLeastStages = 2;
  static constexpr int kRegisterShares = 1;
};

// The hardware wants an octet of rows as 16 blocks, each with 8 halves of every row. Its input k of
// a step must be the one that mma() gets there, so a block has one word from each of four runs.
inline constexpr int kBlockBytes = 8 * sizeof(uint4), kOctetBytes = 8 * kRowBytes;

// Called by a warp. Both addresses are of an octet's first row, in one slice.
__device__ __forceinline__ void arrange_octet(const uint16_t* from, uint16_t* to) {
  const int row = threadIdx.x % 8, quarter = threadIdx.x % kWarp / 8;
  const auto* runs = reinterpret_cast<const uint4*>(from) + 16 * row + (4 * quarter ^ row % 2 * 4);
  const uint4 a = runs[0], b = runs[1], c = runs[2], d = runs[3];
  uint4* blocks = reinterpret_cast<uint4*>(to) + 32 * quarter + row;
  blocks[0] = {a.x, b.x, c.x, d.x};
  blocks[8] = {a.y, b.y, c.y, d.y};
  blocks[16] = {a.z, b.z, c.z, d.z};
  blocks[24] = {a.w, b.w, c.w, d.w};
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define DRAFTLINE_OCTET(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define DRAFTLINE_OCTETS(n) \
  DRAFTLINE_OCTET(n), DRAFTLINE_OCTET(n + 1), DRAFTLINE_OCTET(n + 2), DRAFTLINE_OCTET(n + 3)

// As mma() for each octet, but only begun. `rows` is a descriptor of them in shared memory.
__device__ __forceinline__ void begin_mma(float (&c)[8][4], uint4 a, uint64_t rows) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
      "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
      : DRAFTLINE_OCTETS(0), DRAFTLINE_OCTETS(4)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(rows));
}

__device__ __forceinline__ void begin_mma(float (&c)[16][4], uint4 a, uint64_t rows) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
      : DRAFTLINE_OCTETS(0), DRAFTLINE_OCTETS(4), DRAFTLINE_OCTETS(8), DRAFTLINE_OCTETS(12)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(rows));
}

#undef DRAFTLINE_OCTETS
#undef DRAFTLINE_OCTET

// Each quarter's weights are unpacked while the steps of the one before it run.
template <typename Shape, typename Format>
  requires Shape::kGrouped
__device__ __forceinline__ void multiply_slice(const std::byte* rows, const std::byte* tile,
                                               typename Shape::Sums& sums) {
  // In units of 16 bytes: the address, then the strides along the inputs and along the rows.
  constexpr uint64_t kStrides = uint64_t{kBlockBytes / 16} << 16 | uint64_t{kOctetBytes / 16} << 32;
  const uint64_t descriptor = kStrides | (shared_address(rows) & 0x3ffff) / 16;
  Format format;
  format.load(tile, threadIdx.x % kWarp);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const Quarter w = format.quarter(quarter);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      begin_mma(sums[0], {w.top[i], w.bottom[i], w.top[i + 1], w.bottom[i + 1]},
                descriptor + (4 * quarter + i) * kBlockBytes / 16);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // The compiler must not read a sum before that wait.
#pragma unroll
  for (int i = 0; i < 4 * Shape::kOctets; ++i) asm volatile("" : "+f"(sums[0][i / 4][i % 4]));
}

#endif

}  // namespace draftline::cuda
