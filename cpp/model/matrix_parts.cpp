#include "model/matrix_parts.h"

#include <algorithm>

#include "quant/blocks.h"
#include "quant/widen.h"

namespace draftline {

Tensor widened(const Tensor& stored, HostBytes* storage) {
  Tensor wide = stored;
  wide.type = widened_type(stored.type);
  if (wide.type != stored.type && storage) wide.data = *storage = widen(stored.type, stored.data);
  return wide;
}

Tensor slice_columns(const Tensor& stored, int first, int count, HostBytes* storage) {
  HostBytes wide;
  const Tensor whole = widened(stored, storage ? &wide : nullptr);
  const int block = type_info(whole.type).block_values;
  const bool aligned = first % block == 0 && count % block == 0;
  Tensor part{whole.name,  aligned ? whole.type : DType::F32, {count, whole.rows(), 1, 1}, 2, {},
              whole.scales};
  if (!storage) return part;

  const TypeInfo& info = type_info(part.type);
  const auto bytes = [&](size_t values) { return values / info.block_values * info.block_bytes; };
  std::vector<float> floats(whole.columns());
  for (int64_t r = 0; r < whole.rows(); ++r) {
    const std::byte* row = whole.row(r);
    if (part.type != whole.type) {
      dequantize_row(whole.type, row, whole.columns(), floats.data());
      row = reinterpret_cast<const std::byte*>(floats.data());
    }
    storage->insert(storage->end(), row + bytes(first), row + bytes(first + count));
  }
  part.data = *storage;
  return part;
}

Tensor gather_rows(const Tensor& whole, std::span<const int32_t> rows, HostBytes* storage) {
  Tensor part{whole.name, whole.type, {whole.columns(), std::ssize(rows), 1, 1},
              2,          {},         whole.scales};
  if (!storage) return part;

  storage->reserve(rows.size() * whole.row_bytes());
  for (const int32_t row : rows)
    storage->insert(storage->end(), whole.row(row), whole.row(row + 1));
  part.data = *storage;
  return part;
}

Tensor concatenate_rows(std::span<const Tensor* const> parts, HostBytes* storage) {
  const Tensor& first = *parts.front();
  const bool alike = std::ranges::all_of(
      parts, [&](const Tensor* part) { return part->type == first.type && part->scales.empty(); });
  Tensor joined{first.name, alike ? first.type : DType::F32, {first.columns(), 0, 1, 1}, 2};
  for (const Tensor* part : parts) joined.shape[1] += part->rows();
  if (!storage) return joined;

  for (const Tensor* part : parts) {
    const auto floats = alike ? std::vector<float>() : dequantized(*part);
    const auto data = floats.empty() ? part->data : std::as_bytes(std::span(floats));
    storage->insert(storage->end(), data.begin(), data.end());
  }
  joined.data = *storage;
  return joined;
}

std::vector<float> dequantized(const Tensor& tensor) {
  std::vector<float> values(tensor.rows() * tensor.columns());
  HostBytes storage;
  const Tensor wide = widened(tensor, &storage);
  dequantize_row(wide.type, wide.row(0), std::ssize(values), values.data());
  for (int64_t i = 0; i < std::ssize(values) && !tensor.scales.empty(); ++i) {
    values[i] *= tensor.scale_of_row(i / tensor.columns());
  }
  return values;
}

}  // namespace draftline
