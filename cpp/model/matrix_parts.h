// Makes new matrices in host memory from parts of stored ones. Each function returns the result's
// type and shape. It also copies the data into `storage`, unless that is null, as in a dry run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace draftline {

using HostBytes = std::vector<std::byte>;

// Returns the tensor unchanged, unless it has a type that no kernel reads (quant/widen.h).
Tensor widened(const Tensor& stored, HostBytes* storage);

// The result is fp32 if a cut falls inside a quantized block.
Tensor slice_columns(const Tensor& stored, int first, int count, HostBytes* storage);

Tensor gather_rows(const Tensor& whole, std::span<const int32_t> rows, HostBytes* storage);

// The parts have equally long rows. The result is fp32 if their types differ or they have scales.
Tensor concatenate_rows(std::span<const Tensor* const> parts, HostBytes* storage);

// All of a tensor's values as fp32, times its scales.
std::vector<float> dequantized(const Tensor& tensor);

}  // namespace draftline
