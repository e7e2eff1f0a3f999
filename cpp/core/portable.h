// What compiles both as host code and in CUDA kernels.
#pragma once

// Marks a function that host code and CUDA kernels share.
#ifdef __CUDACC__
#define DRAFTLINE_SHARED __host__ __device__ __forceinline__
#else
#define DRAFTLINE_SHARED inline
#endif

namespace draftline {

template <typename T>
DRAFTLINE_SHARED constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
DRAFTLINE_SHARED constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace draftline
