#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/dtype.h"

namespace draftline {

// A tensor in host memory, laid out as in a GGUF file. It does not own its bytes.
struct Tensor {
  std::string name;
  DType type = DType::F32;
  std::array<int64_t, 4> shape{1, 1, 1, 1};  // fastest dimension first
  int rank = 0;
  std::span<const std::byte> data;

  int64_t columns() const { return shape[0]; }
  int64_t rows() const { return shape[1] * shape[2] * shape[3]; }
  size_t row_bytes() const { return data.size() / rows(); }
  const std::byte* row(int64_t index) const { return data.data() + index * row_bytes(); }
};

}  // namespace draftline
