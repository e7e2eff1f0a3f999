// The inverses of three readers in quant/scalar_blocks.h. Each adds group j to a zeroed block.
#include "cpu/transcode.h"

#include <cstring>

#include "quant/read_group.h"
#include "quant/stored_type.h"

namespace draftline::cpu {
namespace {

void write_half(float value, uint8_t* at) {
  const uint16_t half = float_to_half(value);
  std::memcpy(at, &half, sizeof half);
}

void write_bit_pairs(const Group& group, int j, uint8_t* pairs) {
  for (int i = 0; i < kGroup; ++i) pairs[j / 4 * 32 + i] |= (group.code[i] & 3) << (j % 4 * 2);
}

void write_q2_k(const Group& group, int j, uint8_t* block) {
  for (int half = 0; half < 2; ++half) {
    block[2 * j + half] = group.scale[half] | -group.offset[half] << 4;
  }
  write_bit_pairs(group, j, block + 16);
  write_half(group.d, block + 80);
  write_half(group.offset_d, block + 82);
}

void write_q3_k(const Group& group, int j, uint8_t* block) {
  for (int i = 0; i < kGroup; ++i) block[i] |= group.code[i] >> 2 << j;
  write_bit_pairs(group, j, block + 32);
  for (int half = 0; half < 2; ++half) {
    const int k = 2 * j + half, scale = group.scale[half] + 32;
    block[96 + k % 8] |= (scale & 15) << (k / 8 * 4);
    block[104 + k % 4] |= scale >> 4 << (k / 4 * 2);
  }
  write_half(group.d, block + 108);
}

void write_iq4_xs(const Group& group, int j, uint8_t* block) {
  write_half(group.d, block);
  const int scale = group.scale[0] + 32;
  block[2 + j / 4] |= scale >> 4 << (j % 4 * 2);
  block[4 + j / 2] |= (scale & 15) << (j % 2 * 4);
  for (int i = 0; i < 16; ++i) block[8 + 16 * j + i] = group.code[i] | group.code[i + 16] << 4;
}

}  // namespace

void transcode_block(DType type, const std::byte* row, size_t index, std::byte* out) {
  const DType stored = stored_as(type);
  const auto write = stored == DType::Q2_K   ? write_q2_k
                     : stored == DType::Q3_K ? write_q3_k
                                             : write_iq4_xs;
  std::memset(out, 0, type_info(stored).block_bytes);
  for (int j = 0; j < 8; ++j) {
    write(read_group(type, row, static_cast<int64_t>(8 * index) + j), j,
          reinterpret_cast<uint8_t*>(out));
  }
}

}  // namespace draftline::cpu
