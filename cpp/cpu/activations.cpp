#include "cpu/activations.h"

#include <algorithm>

namespace draftline::cpu {

HostActivations::HostActivations(int columns, int rows)
    : Activations(columns, rows), values_(allocate_zeroed(sizeof(float) * rows * columns)) {}

float* HostActivations::overwrite() {
  for (Copy& copy : copies_) copy.rows = 0;
  return reinterpret_cast<float*>(values_.get());
}

const std::byte* HostActivations::read(const InputFormat& format, int rows,
                                       ThreadPool& pool) const {
  if (!format.quantize) return values_.get();
  const size_t stride = format.row_bytes(width);
  auto copy = std::ranges::find(copies_, format.quantize, &Copy::quantize);
  if (copy == copies_.end()) {
    copy = copies_.insert(copy, {format.quantize, allocate_zeroed(max_rows * stride)});
  }
  if (copy->rows < rows) {
    const auto* values = reinterpret_cast<const float*>(values_.get());
    pool.for_each_light(rows, width, [&](size_t row, int) {
      format.quantize(values + row * width, width, copy->memory.get() + row * stride);
    });
    copy->rows = rows;
  }
  return copy->memory.get();
}

}  // namespace draftline::cpu
