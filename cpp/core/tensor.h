#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace draftline {

// A tensor in host memory, laid out as in a GGUF file. It does not own its bytes.
struct Tensor {
  std::string name;
  DType type = DType::F32;
  std::array<int64_t, 4> shape{1, 1, 1, 1};  // fastest dimension first
  int rank = 0;
  std::span<const std::byte> data;
  // Per-tensor scales, as NVFP4 and FP8 weights have: none, or one for each of the shape[2]
  // matrices, which multiplies all its values.
  std::vector<float> scales;

  int64_t columns() const { return shape[0]; }
  int64_t rows() const { return shape[1] * shape[2] * shape[3]; }
  size_t row_bytes() const { return data.size() / rows(); }
  float scale_of_row(int64_t index) const { return scales.empty() ? 1 : scales[index / shape[1]]; }
  const std::byte* row(int64_t index) const { return data.data() + index * row_bytes(); }
};

}  // namespace draftline
