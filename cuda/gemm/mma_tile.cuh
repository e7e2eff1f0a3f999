// A warp's share of a matrix product: tiles of weights times rows, both in shared memory.
#pragma once

#include "cuda/gemm/formats.cuh"

namespace draftline::cuda {

inline constexpr int kRowBytes = kTileInputs * sizeof(half);  // of one row in one stage

// How much of the output a warp holds in registers.
template <int Tiles, int Octets>
struct WarpShape {
  static constexpr int kTiles = Tiles;    // of 16 outputs
  static constexpr int kOctets = Octets;  // of 8 rows
  static constexpr int kRows = 8 * Octets;
  static constexpr bool kGrouped = false;  // see warpgroup.cuh
  static constexpr int kLeastStages = Tiles == 1 ? 3 : 2;
  // Short kernels keep to half the registers, so that the next ones can start beside them.
  static constexpr int kRegisterShares = Tiles == 1 ? 2 : 1;
  using Sums = float[Tiles][Octets][4];
};

// Rows past the last are never copied. What lies there only reaches sums that nobody stores.
template <typename Shape, typename Format>
  requires(!Shape::kGrouped)
__device__ __forceinline__ void multiply_slice(const std::byte* rows, const std::byte* tiles,
                                               typename Shape::Sums& sums) {
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  Format formats[Shape::kTiles];
#pragma unroll
  for (int m = 0; m < Shape::kTiles; ++m) formats[m].load(tiles + m * Format::kBytes, lane);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    Quarter w[Shape::kTiles];
#pragma unroll
    for (int m = 0; m < Shape::kTiles; ++m) w[m] = formats[m].quarter(quarter);
#pragma unroll
    for (int n = 0; n < Shape::kOctets; ++n) {
      const auto x = element<uint4>(rows, (8 * n + g) * kRowBytes, (4 * quarter + t) ^ (g % 2 * 4));
#pragma unroll
      for (int m = 0; m < Shape::kTiles; ++m) {
        mma(sums[m][n], {w[m].top[0], w[m].bottom[0], w[m].top[1], w[m].bottom[1]}, x.x, x.y);
        mma(sums[m][n], {w[m].top[2], w[m].bottom[2], w[m].top[3], w[m].bottom[3]}, x.z, x.w);
      }
    }
  }
}

__device__ __forceinline__ float apply(const GluActivation& gating, float gate, float value) {
  gate = fminf(gate, gating.limit);
  const float turn = gate * fmaf(gating.cubic * gate, gate, gating.slope);
  return __fdividef(gate, 1 + __expf(-turn)) * fmaxf(fminf(value, gating.limit), -gating.limit);
}

// A lane's sums, by output i (8i + g from the warp's first) and row j (8(j / 2) + 2t + j % 2).
template <typename Shape>
__device__ __forceinline__ float& sum_at(typename Shape::Sums& sums, int i, int j) {
  return sums[i / 2][j / 2][i % 2 * 2 + j % 2];
}

// The results of a warp that multiplied by up, on their way to the one that multiplied by gate.
template <typename Shape>
using Crossing = float[2 * Shape::kTiles][2 * Shape::kOctets][kWarp];

// Called by all `warps` that multiply. `ups` may lie in their ring, which by then is spent.
template <typename Shape, typename Result>
__device__ __forceinline__ void cross_over(int warps, bool is_up, Crossing<Shape>& ups,
                                           Result result) {
  meet(warps);
  if (is_up) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * Shape::kOctets; ++j) ups[i][j][threadIdx.x % kWarp] = result(i, j);
    }
  }
  meet(warps);
}

}  // namespace draftline::cuda
