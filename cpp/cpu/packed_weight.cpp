#include "cpu/packed_weight.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "core/error.h"
#include "cpu/transcode.h"
#include "quant/blocks.h"
#include "quant/folded_signs.h"
#include "quant/stored_type.h"

namespace draftline::cpu {
namespace {

constexpr int kMaxBlockBytes = 256;

// A block's fields are a byte or 16-bit ones, then 32-bit words, then 16-bit ones again. Float
// types count 32 values as a block.
struct BlockLayout {
  int values;
  int bytes;
  int words_begin;
  int words_end;
  uint32_t flip = 0;        // toggled in every word
  bool fifth_bits = false;  // the first word holds a bit for each value
  bool signs = false;       // every second word is as quant/folded_signs.h has it
};

BlockLayout layout_of(DType type, const Kernels& isa) {
  const TypeInfo& info = type_info(type);
  const int values = std::max(info.block_values, kGroup);
  const int bytes = values / info.block_values * info.block_bytes;
  switch (type) {
    case DType::F32:
    case DType::NVFP4:
      return {values, bytes, 0, bytes};
    case DType::F16:
    case DType::BF16:
      return {values, bytes, isa.paired_columns ? 0 : bytes, bytes};
    case DType::Q8_0:
      return {values, bytes, 2, bytes, isa.unsigned_weights ? 0x80808080 : 0};
    case DType::Q4_0:
    case DType::Q5_0:
    case DType::IQ4_NL:
      return {values, bytes, 2, bytes, 0, type == DType::Q5_0};
    case DType::Q2_K:
      return {values, bytes, 0, bytes - 4};
    case DType::Q3_K:
    case DType::Q6_K:
      return {values, bytes, 0, bytes - 2};
    case DType::IQ2_XXS:
      return {values, bytes, 2, bytes, 0, false, true};
    case DType::MXFP4:
      return {values, bytes, 1, bytes};
    default:
      return {values, bytes, 4, bytes, 0, type == DType::Q5_1};
  }
}

// Moves bit 4q + i to bit 8i + q, so that one shift lines a quad's bits up with its four bytes.
uint32_t spread_fifth_bits(uint32_t bits) {
  uint32_t spread = 0;
  for (int q = 0; q < 8; ++q) spread |= ((bits >> 4 * q & 15) * 0x00204081 & 0x01010101) << q;
  return spread;
}

uint32_t gather_fifth_bits(uint32_t spread) {
  uint32_t bits = 0;
  for (int q = 0; q < 8; ++q) bits |= ((spread >> q & 0x01010101) * 0x10204080 >> 28) << 4 * q;
  return bits;
}

template <typename Field, typename Change>
void move_field(const std::byte* from, std::byte* to, const Change& change) {
  Field field;
  std::memcpy(&field, from, sizeof field);
  field = static_cast<Field>(change(field));
  std::memcpy(to, &field, sizeof field);
}

// Calls visit(field type, offset, change) for the fields of a block, on its way in or out.
template <bool kPacking, typename Visit>
void for_each_field(const BlockLayout& layout, const Visit& visit) {
  const auto keep = [](uint32_t field) { return field; };
  const auto flip = [mask = layout.flip](uint32_t field) { return field ^ mask; };
  int offset = 0;
  if (layout.words_begin == 1) visit(uint8_t{}, offset++, keep);
  for (; offset < layout.words_begin; offset += 2) visit(uint16_t{}, offset, keep);
  if (layout.fifth_bits) {
    visit(uint32_t{}, offset, kPacking ? spread_fifth_bits : gather_fifth_bits);
    offset += 4;
  }
  for (; layout.signs && offset < layout.words_end; offset += 8) {
    visit(uint32_t{}, offset, keep);
    visit(uint32_t{}, offset + 4, kPacking ? fold_signs : unfold_signs);
  }
  for (; offset < layout.words_end; offset += 4) visit(uint32_t{}, offset, flip);
  for (; offset < layout.bytes; offset += 2) visit(uint16_t{}, offset, keep);
}

void pack_block(const BlockLayout& layout, const std::byte* rows, size_t row_bytes, int count,
                std::byte* block) {
  for_each_field<true>(layout, [=](auto field, int offset, auto change) {
#pragma GCC unroll 16
    for (int lane = 0; lane < count; ++lane) {
      move_field<decltype(field)>(rows + lane * row_bytes + offset,
                                  block + kPanel * offset + lane * sizeof field, change);
    }
  });
}

// Pads a stripe so that each starts at another offset in a page. Stripes are read in step, and
// those of float weights usually lie a large power of two apart, in the same cache sets. Quantized
// weights are not padded, because that slows Q4_K down.
size_t staggered(size_t stripe_bytes) {
  constexpr size_t kPage = 4096;
  return round_up(stripe_bytes, kPage) + kPage / kStripes;
}

DType checked_type(const Tensor& matrix) {
  const TypeInfo& info = type_info(matrix.type);
  if (!is_supported(matrix.type)) {
    fail(Fault::Unsupported, "tensor '", matrix.name, "' has the unsupported type ", info.name);
  }
  const int multiple = std::max(info.block_values, kGroup);
  if (matrix.rows() < 1 || matrix.rows() > INT_MAX - kPanel || matrix.columns() < 1 ||
      matrix.columns() > INT_MAX || matrix.columns() % multiple != 0) {
    fail(Fault::Unsupported, "tensor '", matrix.name, "' has ", matrix.rows(), " rows of ",
         matrix.columns(), " values; a matrix needs rows of a multiple of ", multiple);
  }
  return matrix.type;
}

}  // namespace

PackedWeight::PackedWeight(const Tensor& matrix, const Kernels& kernels, WeightArena& arena,
                           ThreadPool& pool)
    : Weight(static_cast<int>(matrix.rows()), static_cast<int>(matrix.columns())),
      type_(checked_type(matrix)),
      isa_(kernels),
      kernels_(kernels.for_type(type_)),
      scales_(matrix.scales.empty() ? std::vector{1.0F} : matrix.scales) {
  const BlockLayout layout = layout_of(stored_as(type_), isa_);
  const size_t blocks = inputs / layout.values;
  const size_t block_bytes = size_t{kPanel} * layout.bytes;
  const size_t row_bytes = matrix.row_bytes();
  stripe_bytes_ = ceil_div<size_t>(panels() * blocks, kStripes) * block_bytes;
  if (is_float(type_)) stripe_bytes_ = staggered(stripe_bytes_);
  data_ = arena.allocate(kStripes * stripe_bytes_);
  pool.for_each(panels(), [&](int panel, int) {
    const std::byte* rows = matrix.row(int64_t{panel} * kPanel);
    const int count = std::min(kPanel, outputs - panel * kPanel);
    for (size_t b = 0; b < blocks; ++b) {
      std::byte* block = stripes().block(panel * blocks + b, block_bytes);
      if (stored_as(type_) == type_) {
        pack_block(layout, rows + b * layout.bytes, row_bytes, count, block);
        continue;
      }
      std::byte rewritten[kPanel * kMaxBlockBytes];
      for (int lane = 0; lane < count; ++lane) {
        transcode_block(type_, rows + lane * row_bytes, b, rewritten + lane * kMaxBlockBytes);
      }
      pack_block(layout, rewritten, kMaxBlockBytes, count, block);
    }
  });
}

void PackedWeight::read_row(int row, float* out) const {
  const BlockLayout layout = layout_of(stored_as(type_), isa_);
  const size_t blocks = inputs / layout.values;
  std::byte block[kMaxBlockBytes];
  for (size_t b = 0; b < blocks; ++b) {
    const std::byte* from = stripes().block(row / kPanel * blocks + b, kPanel * layout.bytes);
    for_each_field<false>(layout, [&](auto field, int offset, auto change) {
      move_field<decltype(field)>(from + kPanel * offset + row % kPanel * sizeof field,
                                  block + offset, change);
    });
    dequantize_row(stored_as(type_), levels_of(type_), block, layout.values,
                   out + b * layout.values);
  }
}

}  // namespace draftline::cpu
