#include "data.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "quant/blocks.h"

namespace draftline::test {
namespace {

// Where a block keeps its half-precision scales, and how large its integers get.
struct Scales {
  int offset;
  int count;
  float largest;
};

Scales scales_of(DType type) {
  using enum DType;
  switch (type) {
    case Q8_0:
    case IQ4_NL:
    case IQ2_XXS:
    case IQ2_XS:
    case IQ2_S:
      return {0, 1, 128};
    case Q4_0:
    case Q5_0:
    case IQ1_S:
    case IQ1_M:
      return {0, 1, 16};
    case Q4_1:
    case Q5_1:
      return {0, 2, 32};
    case Q2_K:
      return {80, 2, 128};
    case Q3_K:
      return {108, 1, 128};
    case Q6_K:
      return {208, 1, 2048};
    case IQ3_XXS:
    case IQ3_S:
      return {0, 1, 512};
    case IQ4_XS:
      return {0, 1, 2048};
    case TQ1_0:
      return {52, 1, 2};
    case TQ2_0:
      return {64, 1, 2};
    default:
      return {0, 2, 1024};
  }
}

void write_float(DType type, float value, std::byte* to) {
  const uint32_t bits = type == DType::F32   ? bits_of(value)
                        : type == DType::F16 ? float_to_half(value)
                                             : bits_of(value) >> 16;
  std::memcpy(to, &bits, type == DType::F32 ? 4 : 2);
}

// Gives a block of random bytes scales that keep its weights below about 1.
void write_scales(DType type, Random& random, std::byte* block) {
  if (type == DType::MXFP4) {
    block[0] = static_cast<std::byte>(121 + random.below(4));
    return;
  }
  if (type == DType::NVFP4) {  // subnormal and normal ones, and the odd NaN
    for (int i = 0; i < 4; ++i) {
      block[i] = static_cast<std::byte>(random.below(16) ? random.below(32) : 0x7f);
    }
    return;
  }
  const Scales scales = scales_of(type);
  for (int i = 0; i < scales.count; ++i) {
    const float size = (random.below(4) ? 1 : -1) * (0.4F + 0.05F * random.normal());
    const float scale = size / scales.largest * (i ? 8 : 1);
    if (type != DType::IQ1_M) {
      write_float(DType::F16, scale, block + scales.offset + 2 * i);
      continue;
    }
    for (int k = 0; k < 4; ++k) {
      std::byte& byte = block[49 + 2 * k];
      byte = (byte & std::byte{15}) | static_cast<std::byte>(float_to_half(scale) >> (4 * k) << 4);
    }
  }
}

}  // namespace

Floats side_by_side(const std::vector<Floats>& parts, int rows) {
  Floats joined;
  for (int row = 0; row < rows; ++row) {
    for (const Floats& part : parts) {
      const size_t width = part.size() / rows;
      joined.insert(joined.end(), part.data() + row * width, part.data() + (row + 1) * width);
    }
  }
  return joined;
}

Floats columns(const Floats& matrix, int width, int first, int count) {
  Floats part;
  for (size_t at = first; at < matrix.size(); at += width) {
    part.insert(part.end(), &matrix[at], &matrix[at] + count);
  }
  return part;
}

float Random::normal() {
  const uint64_t word = bits();
  float sum = 0;
  for (int i = 0; i < 4; ++i) sum += static_cast<float>(word >> 16 * i & 0xffff) / 65535 - 0.5F;
  return sum * std::sqrt(3.0F);
}

Floats Random::normals(size_t count, float deviation, float mean) {
  Floats values(count);
  for (float& value : values) value = mean + deviation * normal();
  return values;
}

Floats Random::dense_rows(int rows, int width) {
  Floats values = normals(static_cast<size_t>(rows) * width);
  for (size_t r = 0; r < static_cast<size_t>(rows); ++r) {
    const std::span row(values.data() + r * width, width);
    const float magnitude = std::ldexp(1.0F, below(6) - 4);
    for (float& value : row) value *= magnitude;
    if (r % 3 == 1) row[below(width)] *= 30;
    if (r % 7 == 5) std::ranges::fill(row.subspan(below(width / kGroup) * kGroup, kGroup), 0);
  }
  return values;
}

Floats Random::probe_rows(int rows, int width, int stride) {
  Floats values(static_cast<size_t>(rows) * width);
  for (int r = 0; r < rows; ++r) {
    for (int i = r % stride; i < width; i += stride) values[r * width + i] = below(2) ? 1 : -1;
  }
  return values;
}

Matrix::Matrix(DType dtype, int rows, int columns, Random& random, int fill)
    : type(dtype), outputs(rows), inputs(columns), values(static_cast<size_t>(rows) * columns) {
  const TypeInfo& info = type_info(type);
  bytes.resize(values.size() / info.block_values * info.block_bytes);
  for (size_t at = 0; at < bytes.size(); at += info.block_bytes) {
    std::byte* block = &bytes[at];
    if (is_float(type)) {
      write_float(type, random.normal() / 8, block);
      continue;
    }
    for (int i = 0; i < info.block_bytes; ++i) {
      block[i] = static_cast<std::byte>(fill < 0 ? random.bits() : fill);
    }
    write_scales(type, random, block);
  }
  dequantize_row(type, bytes.data(), static_cast<int64_t>(values.size()), values.data());
}

Matrix::Matrix(int rows, int columns, const Floats& floats)
    : type(DType::F32), outputs(rows), inputs(columns), values(floats) {
  const auto view = std::as_bytes(std::span(floats));
  bytes.assign(view.begin(), view.end());
}

Tensor Matrix::tensor() const {
  return {"matrix", type, {inputs, outputs, 1, 1}, 2, bytes, scales};
}

TestActivations::TestActivations(Backend& backend, int width)
    : backend_(backend),
      width_(width),
      activations_(backend.activations(width, kMaxRows)),
      floats_(backend, static_cast<size_t>(kMaxRows) * width) {}

Activations& TestActivations::write(const float* host, int rows) {
  backend_.upload(floats_.data(), host, sizeof(float) * rows * width_);
  backend_.store_activations(floats_.data(), rows, width_, 1, *activations_, 0);
  return *activations_;
}

Floats TestActivations::read(int rows) {
  if (!identity_) {
    Floats ones(static_cast<size_t>(width_) * width_);
    for (int i = 0; i < width_; ++i) ones[i * width_ + i] = 1;
    identity_ = Matrix(width_, width_, ones).load(backend_);
  }
  if (rows <= kMaxLogitRows) {
    backend_.project_logits(*activations_, *identity_, rows, 1, 0, floats_.data());
  } else {
    const auto weight = to_device(backend_, Floats(width_, 1));
    const auto unused = backend_.activations(width_, kMaxRows);
    backend_.project_residual(*activations_, {identity_.get()}, rows, false, floats_.data(),
                              {weight.data(), 1}, *unused);
    backend_.fetch(floats_.data(), sizeof(float));  // before `weight` and `unused` are freed
  }
  return to_host(backend_, floats_, static_cast<size_t>(rows) * width_);
}

}  // namespace draftline::test
