#include "quant/blocks.h"

#include "quant/read_group.h"

namespace draftline {

void dequantize_row(DType type, const Levels& levels, const std::byte* row, int64_t columns,
                    float* out) {
  if (is_float(type)) {
    for (int64_t i = 0; i < columns; ++i) out[i] = read_float(type, row, i);
    return;
  }
  for (int64_t index = 0; index < columns / kGroup; ++index) {
    const Group group = read_group(type, row, index);
    for (int i = 0; i < kGroup; ++i) {
      const int level = levels.count ? levels.value[group.code[i]] : group.code[i] - group.zero;
      const int scale = group.scale[i / 16], offset = group.offset[i / 16];
      *out++ = levels.step * group.d * static_cast<float>(scale) * static_cast<float>(level) +
               group.offset_d * static_cast<float>(offset);
    }
  }
}

}  // namespace draftline
