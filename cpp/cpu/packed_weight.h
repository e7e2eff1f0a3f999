#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace draftline::cpu {

// A matrix in panels of kPanel rows, the last one padded. A panel's block is its rows' blocks
// transposed field by field: what lies at byte `offset` of a block in the file lies at
// kPanel * offset, followed by the same field of the other rows. Fields have 8, 16 or 32 bits.
class PackedWeight final : public Weight {
 public:
  PackedWeight(const Tensor& matrix, const Kernels& kernels, WeightArena& arena, ThreadPool& pool);

  int panels() const { return ceil_div(outputs, kPanel); }
  Stripes stripes() const { return {data_.get(), stripe_bytes_}; }
  const TypeKernels& kernels() const { return kernels_; }
  float scale_of_row(int row) const { return scales_[row * scales_.size() / outputs]; }

  void read_row(int row, float* out) const;

 private:
  DType type_;
  const Kernels& isa_;  // which decides the layout
  TypeKernels kernels_;
  std::vector<float> scales_;  // for equal runs of rows
  size_t stripe_bytes_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace draftline::cpu
