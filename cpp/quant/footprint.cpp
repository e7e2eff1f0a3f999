#include "quant/footprint.h"

#include "core/portable.h"

namespace draftline {

size_t cpu_bytes(const Tensor& matrix) {
  const TypeInfo& stored = type_info(stored_as(matrix.type));
  const size_t row_bytes = matrix.columns() / stored.block_values * stored.block_bytes;
  return round_up<size_t>(matrix.rows(), 16) * row_bytes;
}

// Tiles come in fours, and every row has a scale.
size_t cuda_bytes(const Tensor& matrix) {
  const auto rows = round_up<size_t>(matrix.rows(), 64);
  const size_t tiles = rows / 16 * ceil_div<size_t>(matrix.columns(), 128);
  return tiles * cuda_tile_bytes(matrix.type) + rows * sizeof(float);
}

}  // namespace draftline
