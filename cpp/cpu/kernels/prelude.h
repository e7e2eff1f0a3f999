// The kernels are written once and compiled by each file in isa/, which includes this header, turns
// its instruction set on, defines the primitives that isa/portable.cpp documents, and includes
// kernels/table.h.
//
// The order matters. The linker keeps one copy of an inline function, and a copy built for AVX2
// would crash older processors. So everything shared is included here, while the target is still
// the baseline, and everything after is in an unnamed namespace.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/half.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "quant/blocks.h"
#include "quant/codebooks.h"

#define DRAFTLINE_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define DRAFTLINE_BEGIN_TARGET(features) \
  DRAFTLINE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define DRAFTLINE_END_TARGET DRAFTLINE_PRAGMA(clang attribute pop)
#else
#define DRAFTLINE_BEGIN_TARGET(features) DRAFTLINE_PRAGMA(GCC target(features))
#define DRAFTLINE_END_TARGET
#endif

// Register tiles are arrays, which stay in registers only if every loop over them is unrolled.
// Under a sanitizer that would only multiply the checks to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define DRAFTLINE_UNROLL
#else
#define DRAFTLINE_UNROLL DRAFTLINE_PRAGMA(GCC unroll 16)
#endif
#define DRAFTLINE_NO_UNROLL DRAFTLINE_PRAGMA(GCC unroll 1)
#define DRAFTLINE_INLINE [[gnu::always_inline]] inline

namespace draftline::cpu {

template <int kBytes>
struct Vectors {
  // GCC drops the attribute from an alias declaration that depends on a template parameter.
  // NOLINTBEGIN(modernize-use-using)
  typedef float Floats __attribute__((vector_size(kBytes)));
  typedef int32_t Ints __attribute__((vector_size(kBytes)));
  typedef uint32_t Words __attribute__((vector_size(kBytes)));
  typedef uint64_t Longs __attribute__((vector_size(kBytes)));
  // NOLINTEND(modernize-use-using)
};

DRAFTLINE_INLINE int32_t quad_of(const int8_t* bytes, int quad) {
  int32_t word;
  std::memcpy(&word, bytes + 4 * quad, sizeof word);
  return word;
}

}  // namespace draftline::cpu
