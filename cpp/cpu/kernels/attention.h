// Attention for a tile of queries over one span of positions. A key that a query may not see gets
// the weight zero, and adding zero changes no bit, so the tile's other queries make no difference.
#pragma once

#include "cpu/kernels/float_tile.h"
#include "cpu/kernels/kv_formats.h"

namespace draftline::cpu {
namespace {

template <typename Type>
constexpr size_t kRowBytes = size_t{kPanel} * Type::kBytes;

// out[r][column] (+)= the sum over i < length of rows[r][i] * panels[column / kPanel][i][column]
struct CacheMatmul {
  const std::byte* panels;
  size_t panel_bytes;
  const float* rows;
  size_t row_stride;
  int length;
  float* out;
  size_t out_stride;
  bool accumulate;
  const std::byte* ahead;  // prefetched meanwhile
  size_t ahead_step = 0;   // bytes for each i
};

// `rows` is at most kRows.
template <typename Type, int kRows, int kPanels>
void multiply_tile(const CacheMatmul& args, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<Type, kRows - 1, kPanels>(args, rows);
  }
  FloatTile<Type, kRows, kPanels> tile;
  if (args.accumulate) tile.read(args.out, args.out_stride);
  for (size_t i = 0; i < static_cast<size_t>(args.length); ++i) {
    __builtin_prefetch(args.ahead + i * args.ahead_step);
    tile.add(args.panels + i * kRowBytes<Type>, args.panel_bytes, args.rows + i, args.row_stride);
  }
  tile.write(args.out, args.out_stride);
}

// Covers `rows` by `panels` with register tiles, which prefetch `ahead_bytes` between them.
template <typename Type>
void matmul_cache(CacheMatmul args, int rows, int panels, size_t ahead_bytes) {
  // A short tile spans two panels, or there would be too few sums to hide their latency.
  constexpr int kShort = kFloatTileRows / 2;
  const int tiles = ceil_div(rows, kFloatTileRows);
  const size_t step = std::min(kRowBytes<Type>, ahead_bytes / (tiles * panels * args.length));
  for (int left = tiles; left > 0; --left) {
    const int count = ceil_div(rows, left);
    CacheMatmul tile = args;
    for (int panel = 0; panel < panels;) {
      const int width = count <= kShort && panel + 1 < panels ? 2 : 1;
      tile.ahead_step = step * width;
      if (width == 2) {
        multiply_tile<Type, kShort, 2>(tile, count);
      } else {
        multiply_tile<Type, kFloatTileRows, 1>(tile, count);
      }
      tile.ahead += tile.ahead_step * tile.length;
      tile.panels += width * tile.panel_bytes;
      tile.out += width * kPanel;
      panel += width;
    }
    args.ahead = tile.ahead;
    args.rows += count * args.row_stride;
    args.out += count * args.out_stride;
    rows -= count;
  }
}

// Turns scores[begin, end), whole vectors, into weights, which are zero outside first to last.
// Writes the best score and the sum of the weights to `summary`.
inline void softmax_span(float* scores, int begin, int end, int first, int last, float* summary) {
  Floats best = splat(-kInfinity);
  for (int i = begin; i < end; i += kLanes) {
    auto score = load<Floats>(scores + i);
    if (i < first || i + kLanes - 1 > last) {
      const Ints key = lane_numbers() + i;
      score = ((key - first) | (last - key)) < 0 ? splat(-kInfinity) : score;
      store(scores + i, score);
    }
    best = larger(score, best);
  }
  best = larger(fold(best, larger), splat(std::numeric_limits<float>::lowest()));
  Floats total{};
  for (int i = begin; i < end; i += kLanes) {
    const Floats weight = exponential(load<Floats>(scores + i) - best);
    store(scores + i, weight);
    total += weight;
  }
  summary[0] = best[0];
  summary[1] = fold(total, plus)[0];
}

// Multiplies `count` columns of each row of [rows][kSpan] by their bf16 scales.
inline void scale_columns(float* x, int rows, int count, const std::byte* scales) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats scale = from_bf16(scales + i * sizeof(uint16_t));
    for (float* at = x + i; at < x + rows * kSpan; at += kSpan) store(at, load<Floats>(at) * scale);
  }
}

template <typename Type>
void attend_span_of(const QueryTile& tile, int span, float* partials) {
  constexpr bool kScaled = std::is_same_v<Type, Q8Codes>;
  const Attention& attention = *tile.attention;
  const int size = attention.head_size;
  const size_t stride = partial_floats(size);
  const HeadPage layout(attention, tile.kv_head);
  const size_t page_bytes = size_t{Type::kBytes} * kPageSize * size;

  // Positions from here on count from the start of the span. Only pages in [begin, end) exist.
  const int origin = span * kSpan;
  const int tile_end = tile.last_key[tile.count - 1] + 1 - origin;
  const int begin = std::max(tile.first_key[0] - origin, 0);
  const int end = std::min(tile_end, kSpan);
  const auto cache = [&](int position, size_t offset) {
    return attention.page(tile.pages, origin + position) + offset;
  };

  alignas(kCacheLine) float queries[kMaxQueries * kMaxHeadSize];
  for (int query = 0; query < tile.count; ++query) {
    for (int d = 0; d < size; d += kLanes) {
      // An infinite query could score minus infinity, which would pass for a mask.
      const auto q = load<Floats>(tile.q[query] + d);
      store(queries + query * size + d, nan_unless_finite(q, q * tile.scale));
    }
  }

  // Keys prefetch their page's values, and values the keys of the next span.
  alignas(kCacheLine) float scores[kMaxQueries * kSpan];
  const int panels_begin = begin / kPanel * kPanel;
  const int panels_end = round_up(end, kPanel);
  for (int from = panels_begin, to; from < panels_end; from = to) {
    to = std::min(round_up(from + 1, kPageSize), panels_end);
    matmul_cache<Type>(
        {cache(from, layout.key(from % kPageSize, 0)), size * kRowBytes<Type>, queries,
         static_cast<size_t>(size), size, scores + from, kSpan, false, cache(from, layout.values)},
        tile.count, (to - from) / kPanel, page_bytes);
    if constexpr (kScaled) {
      scale_columns(scores + from, tile.count, to - from,
                    cache(from, layout.key_scale(from % kPageSize)));
    }
  }

  for (int query = 0; query < tile.count; ++query) {
    softmax_span(scores + query * kSpan, panels_begin, panels_end, tile.first_key[query] - origin,
                 tile.last_key[query] - origin, partials + query * stride + size);
  }

  // A zero weight would not mask a NaN. These bounds are exact, and write_slot() keeps the values
  // within them finite.
  for (int from = begin, to; from < end; from = to) {
    to = std::min(round_up(from + 1, kPageSize), end);
    if constexpr (kScaled) {
      const int aligned = from / kPanel * kPanel;
      scale_columns(scores + aligned, tile.count, to - aligned,
                    cache(from, layout.value_scale(aligned % kPageSize)));
    }
    const int next = from + kSpan < tile_end ? from + kSpan : from;
    matmul_cache<Type>(
        {cache(from, layout.value(from % kPageSize, 0)), kPageSize * kRowBytes<Type>, scores + from,
         kSpan, to - from, partials, stride, from != begin, cache(next, layout.keys)},
        tile.count, size / kPanel, page_bytes);
  }
}

inline void attend_span(const QueryTile& tile, int span, float* partials) {
  const bool q8 = tile.attention->kv_type == KvType::Q8;
  (q8 ? attend_span_of<Q8Codes> : attend_span_of<F16>)(tile, span, partials);
}

// A span in which a query sees nothing has the lowest score and no weight, so it merges exactly.
inline void merge_spans(const QueryTile& tile, const float* next, float* partials) {
  const int size = tile.attention->head_size;
  const size_t stride = partial_floats(size);
  for (int query = 0; query < tile.count; ++query, next += stride, partials += stride) {
    const float best = larger(partials[size], next[size]);
    const Floats factors =
        exponential((lane_numbers() == 0 ? splat(partials[size]) : splat(next[size])) - best);
    const Floats earlier = splat(factors[0]);
    const Floats later = splat(factors[1]);
    for (int d = 0; d < size; d += kLanes) {
      store(partials + d,
            fused(load<Floats>(next + d), later, load<Floats>(partials + d) * earlier));
    }
    partials[size] = best;
    partials[size + 1] = next[size + 1] * factors[1] + partials[size + 1] * factors[0];
  }
}

inline void finish_attention(const QueryTile& tile, const float* partials) {
  const int size = tile.attention->head_size;
  for (int query = 0; query < tile.count; ++query, partials += partial_floats(size)) {
    const float* sink = tile.sinks[query];
    // The weight may overflow, which rightly leaves zeros. 0 * sink is NaN for an infinite sink.
    const float sink_weight = sink ? std::exp(*sink - partials[size]) + 0 * *sink : 0;
    const float inverse = 1 / (partials[size + 1] + sink_weight);
    for (int d = 0; d < size; d += kLanes) {
      // Merging an empty span turns -0 into +0, so do that whether or not there was one.
      store(tile.out[query] + d, load<Floats>(partials + d) * inverse + 0.0F);
    }
    if (tile.attention->kv_type == KvType::Q8) hadamard(tile.out[query], size, tile.out[query]);
  }
}

}  // namespace
}  // namespace draftline::cpu
