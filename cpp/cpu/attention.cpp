#include "cpu/attention.h"

#include <algorithm>
#include <span>

namespace draftline::cpu {
namespace {

// With fewer tiles than this for each thread, whole tiles would not balance.
constexpr size_t kTilesPerThread = 8;

int first_span(const QueryTile& tile) { return tile.first_key[0] / kSpan; }
int last_span(const QueryTile& tile) { return tile.last_key[tile.count - 1] / kSpan; }

}  // namespace

void write_head(const HeadPage& layout, const uint16_t* key, const uint16_t* value, std::byte* page,
                int slot) {
  auto* cache = reinterpret_cast<uint16_t*>(page);
  uint16_t* column = cache + layout.key(slot, 0);
  for (int d = 0; d < layout.size; ++d) column[d * kPanel] = key[d];
  for (int d = 0; d < layout.size; d += kPanel) {
    std::copy_n(value + d, kPanel, cache + layout.value(slot, d));
  }
}

// A head that fp16 cannot hold is stored as a NaN key with a zero value. The key makes NaN of the
// rows that see it, and the mask hides it from the rest. A NaN value would reach those too, through
// a weight of zero.
void write_slot(const Kernels& kernels, const Attention& attention, const float* keys,
                const float* values, std::byte* page, int slot) {
  const int size = attention.head_size;
  uint16_t key[kMaxHeadSize], value[kMaxHeadSize];
  for (int head = 0; head < attention.kv_heads; ++head) {
    if (!kernels.to_fp16(keys + head * size, size, key) ||
        !kernels.to_fp16(values + head * size, size, value)) {
      std::fill_n(key, size, kFp16Nan);
      std::fill_n(value, size, 0);
    }
    write_head(HeadPage(attention, head), key, value, page, slot);
  }
}

void read_slot(const Attention& attention, const std::byte* page, int slot, uint16_t* out) {
  const auto* cache = reinterpret_cast<const uint16_t*>(page);
  const int width = attention.kv_heads * attention.head_size;
  for (int i = 0; i < width; ++i) {
    const HeadPage layout(attention, i / attention.head_size);
    out[i] = cache[layout.key(slot, i % attention.head_size)];
    out[width + i] = cache[layout.value(slot, i % attention.head_size)];
  }
}

void AttentionRunner::run(Queries q, const Attention& attention, float scale,
                          const ForwardBatch& batch, float* out) {
  const int group = attention.heads / attention.kv_heads;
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
