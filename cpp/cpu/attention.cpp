#include "cpu/attention.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace draftline::cpu {
namespace {

// With fewer tiles than this for each thread, whole tiles would not balance.
constexpr size_t kTilesPerThread = 8;

int first_span(const QueryTile& tile) { return tile.first_key[0] / kSpan; }
int last_span(const QueryTile& tile) { return tile.last_key[tile.count - 1] / kSpan; }

template <typename Element>
void scatter(const HeadPage& layout, const Element* key, const Element* value, std::byte* page,
             int slot) {
  auto* column = reinterpret_cast<Element*>(page + layout.key(slot, 0));
  for (int d = 0; d < layout.size; ++d) column[d * kPanel] = key[d];
  for (int d = 0; d < layout.size; d += kPanel) {
    std::memcpy(page + layout.value(slot, d), value + d, kPanel * sizeof(Element));
  }
}

// In both formats, a head beyond fp16's range is stored as a NaN key with a zero value. The key
// makes NaN of the rows that see it, and the mask hides it from the rest. A NaN value would reach
// those too, through a weight of zero.
void encode_fp16(const Kernels& kernels, const HeadPage& layout, const float* key,
                 const float* value, std::byte* page, int slot) {
  uint16_t halves[2][kMaxHeadSize];
  if (!kernels.to_fp16(key, layout.size, halves[0]) ||
      !kernels.to_fp16(value, layout.size, halves[1])) {
    std::fill_n(halves[0], layout.size, kFp16Nan);
    std::fill_n(halves[1], layout.size, 0);
  }
  scatter(layout, halves[0], halves[1], page, slot);
}

void encode_q8(const Kernels& kernels, const HeadPage& layout, const float* key, const float* value,
               std::byte* page, int slot) {
  int8_t codes[2][kMaxHeadSize];
  uint16_t key_scale = 0, value_scale = 0;
  if (!kernels.to_q8(key, layout.size, codes[0], &key_scale) ||
      !kernels.to_q8(value, layout.size, codes[1], &value_scale)) {
    std::memset(codes, 0, sizeof codes);
    key_scale = kBf16Nan;
  }
  scatter(layout, codes[0], codes[1], page, slot);
  std::memcpy(page + layout.key_scale(slot), &key_scale, sizeof key_scale);
  std::memcpy(page + layout.value_scale(slot), &value_scale, sizeof value_scale);
}

}  // namespace

void write_head(const HeadPage& layout, const uint16_t* key, const uint16_t* value, std::byte* page,
                int slot) {
  scatter(layout, key, value, page, slot);
}

void write_slot(const Kernels& kernels, const Attention& attention, const float* keys,
                const float* values, std::byte* page, int slot) {
  const auto encode = attention.kv_type == KvType::Q8 ? encode_q8 : encode_fp16;
  for (int head = 0; head < attention.kv_heads; ++head) {
    const int at = head * attention.head_size;
    encode(kernels, HeadPage(attention, head), keys + at, values + at, page, slot);
  }
}

void read_slot(const Attention& attention, const std::byte* page, int slot, uint16_t* out) {
  auto* keys = reinterpret_cast<std::byte*>(out);
  std::byte* values = keys + attention.kv_heads * attention.head_bytes();
  const auto take = [&](size_t key, size_t value, size_t bytes) {
    keys = std::copy_n(page + key, bytes, keys);
    values = std::copy_n(page + value, bytes, values);
  };
  for (int head = 0; head < attention.kv_heads; ++head) {
    const HeadPage layout(attention, head);
    for (int d = 0; d < layout.size; ++d) {
      take(layout.key(slot, d), layout.value(slot, d), layout.element_bytes);
    }
    if (attention.kv_type == KvType::Q8) {
      take(layout.key_scale(slot), layout.value_scale(slot), sizeof(uint16_t));
    }
  }
}

float* AttentionRunner::rotate(const float* q, const Attention& attention, int rows) {
  const size_t size = attention.head_size, width = attention.heads * size;
  auto* rotated = rotated_queries_.reserve<float>(rows * width);
  pool_.for_each_light(rows, static_cast<int>(width), [&](size_t row, int) {
    for (size_t at = row * width; at < (row + 1) * width; at += size) {
      kernels_.hadamard(q + at, attention.head_size, rotated + at);
    }
  });
  return rotated;
}

void AttentionRunner::run(Queries q, const Attention& attention, float scale,
                          const ForwardBatch& batch, float* out) {
  const int group = attention.heads / attention.kv_heads;
  if (attention.kv_type == KvType::Q8) q.values = rotate(q.values, attention, batch.row_count);
  tiles_.clear();
  for (const SequenceSlice& slice : std::span(batch.slices, batch.slice_count)) {
    for (int kv_head = 0; kv_head < attention.kv_heads; ++kv_head) {
      for (int query = 0; query < slice.rows * group; ++query) {
        if (query % kMaxQueries == 0) {
          tiles_.push_back({&attention, slice.pages, kv_head, 0, scale});
        }
        const int row = query / group;
        const size_t head = static_cast<size_t>(slice.first_row + row) * attention.heads +
                            kv_head * group + query % group;
        QueryTile& tile = tiles_.back();
        tile.q[tile.count] = q.values + head * attention.head_size;
        tile.sinks[tile.count] = q.sinks ? q.sinks + head % attention.heads : nullptr;
        tile.out[tile.count] = out + head * attention.head_size;
        tile.first_key[tile.count] = attention.first_key(slice.position + row);
        tile.last_key[tile.count] = attention.last_key(slice.position + row, slice);
        ++tile.count;
      }
    }
  }
  const size_t partial = partial_floats(attention.head_size);
  if (pool_.size() > 1 && tiles_.size() < kTilesPerThread * pool_.size()) {
    run_by_span(partial);
  } else {
    run_by_tile(partial);
  }
}

void AttentionRunner::run_by_tile(size_t partial) {
  const size_t size = kMaxQueries * partial;
  auto* scratch = partials_.reserve<float>(2 * size * pool_.size());
  pool_.for_each(static_cast<int>(tiles_.size()), [&](int index, int thread) {
    const QueryTile& tile = tiles_[index];
    float* merged = scratch + 2 * size * thread;
    kernels_.attend_span(tile, first_span(tile), merged);
    for (int span = first_span(tile) + 1; span <= last_span(tile); ++span) {
      kernels_.attend_span(tile, span, merged + size);
      kernels_.merge_spans(tile, merged + size, merged);
    }
    kernels_.finish_attention(tile, merged);
  });
}

void AttentionRunner::run_by_span(size_t partial) {
  pieces_.clear();
  tile_offsets_.clear();
  size_t floats = 0;
  for (const QueryTile& tile : tiles_) {
    tile_offsets_.push_back(floats);
    for (int span = first_span(tile); span <= last_span(tile); ++span) {
      pieces_.push_back({&tile, span, floats});
      floats += tile.count * partial;
    }
  }
  auto* scratch = partials_.reserve<float>(floats);
  pool_.for_each(static_cast<int>(pieces_.size()), [&](int index, int) {
    const Piece& piece = pieces_[index];
    kernels_.attend_span(*piece.tile, piece.span, scratch + piece.offset);
  });
  const int tiles = static_cast<int>(tiles_.size());
  pool_.for_each_light(tiles, static_cast<int>(floats / std::max(tiles, 1)), [&](int index, int) {
    const QueryTile& tile = tiles_[index];
    float* merged = scratch + tile_offsets_[index];
    for (int later = 1; later <= last_span(tile) - first_span(tile); ++later) {
      kernels_.merge_spans(tile, merged + later * partial * tile.count, merged);
    }
    kernels_.finish_attention(tile, merged);
  });
}

}  // namespace draftline::cpu
