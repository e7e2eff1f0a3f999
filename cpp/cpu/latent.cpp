#include "cpu/latent.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <span>
#include <vector>

#include "cpu/attention.h"
#include "cpu/matmul.h"

namespace draftline::cpu {
namespace {

const float* floats_of(const Activations& rows, int count, ThreadPool& pool) {
  return reinterpret_cast<const float*>(
      static_cast<const HostActivations&>(rows).read({}, count, pool));
}

// Rotates `count` consecutive vectors of `size`.
void rotate(const Rope& rope, int position, float* vectors, int count, int size) {
  for (int column = size - 2 * rope.pairs; column < size; column += 2) {
    const RopePair rotation(rope, size, column, position);
    for (float* pair = vectors + column; pair < vectors + count * size; pair += size) {
      rotation.apply(pair[0], pair[1]);
    }
  }
}

class CpuLatentOps final : public LatentOps {
 public:
  CpuLatentOps(Backend& backend, const Kernels& kernels, ThreadPool& pool)
      : backend_(backend), kernels_(kernels), pool_(pool) {}

  void project(const Activations& in, const LatentLayer& layer, const ForwardBatch& batch,
               const LatentQueries& q) override {
    const int rows = batch.row_count, size = layer.size();
    const int extra = layer.compressing ? layer.compressing->outputs : 0;
    auto* latents = floats_.reserve<float>(static_cast<size_t>(rows) * (size + extra));
    float* extras = latents + rows * size;
    float* low_rank = layer.query_down ? overwrite(*q.low_rank) : nullptr;
    run_together(
        pool_,
        {matmul(in, layer.latent, rows, latents), matmul(in, layer.query_down, rows, low_rank),
         matmul(in, layer.compressing, rows, extras)},
        rows);
    pool_.for_each_light(rows, 4 * size + extra, [&](size_t row, int) {
      const auto [pages, position] = batch.rows[row];
      if (std::byte* kept = layer.window.row(pages, position)) {
        store_latent(latents + row * size, size, layer.latent_norm, layer.rope, position, kept);
      }
      if (!low_rank) return;
      float* own = low_rank + row * q.low_rank->width;
      kernels_.rms_norm(own, q.low_rank->width, layer.query_norm, own);
      if (extra == 0) return;
      const int width = layer.compressor_state_width();
      const float* projected = extras + row * extra;
      std::transform(projected, projected + width,
                     layer.position_bias + position % layer.compressor.rows.ratio * width,
                     reinterpret_cast<float*>(layer.compressor_state.row(pages, position)),
                     std::plus());
      std::copy(projected + width, projected + extra, q.index_weights + row * layer.indexer.heads);
    });
    if (low_rank) make_queries(layer, batch, q);
  }

  void select_top_k(const Indexer& indexer, const ForwardBatch& batch,
                    const LatentQueries& q) override {
    const int heads = indexer.heads, size = indexer.keys.size();
    const float* queries = floats_of(*q.index_heads, batch.row_count, pool_);
    auto* columns = floats_.reserve<float>(static_cast<size_t>(heads) * size);  // [size][heads]
    std::vector<uint64_t> ranks;
    for (size_t row = 0; row < static_cast<size_t>(batch.row_count); ++row) {
      const Row own = batch.rows[row];
      if (!indexer.excludes(own.position)) continue;
      for (int i = 0; i < heads * size; ++i) {
        const float query = queries[row * heads * size + i];
        columns[i % size * heads + i / size] = std::isinf(query) ? NAN : query;  // ReLU hides -inf
      }
      ranks.resize(indexer.candidates(own.position));
      pool_.for_each_light(std::ssize(ranks), heads * size / 4, [&](int index, int) {
        const auto* key = reinterpret_cast<uint16_t*>(indexer.keys.rows.row(own.pages, index));
        ranks[index] =
            rank_of(score(key, size, columns, q.index_weights + row * heads, heads), index);
      });
      const bool finite =
          std::ranges::all_of(ranks, [](uint64_t rank) { return std::isfinite(score_of(rank)); });
      std::ranges::nth_element(ranks, ranks.begin() + indexer.top_k, std::greater());
      const std::span chosen(q.chosen + row * indexer.top_k, indexer.top_k);
      std::ranges::transform(std::span(ranks).first(indexer.top_k), chosen.begin(), token_of);
      std::ranges::sort(chosen);
      if (!finite) chosen.front() = kNoSelection;
    }
  }

  // A row's keys are gathered into pages, a span at a time, for the kernels of ordinary attention.
  void attend(const LatentLayer& layer, const ForwardBatch& batch, const LatentQueries& q,
              Activations& out) override {
    const int size = layer.size();
    const Attention gathered{.heads = 1, .kv_heads = 1, .head_size = size, .table_columns = 1};
    const int together =
        std::clamp(layer.heads * batch.row_count / pool_.size(), kMaxQueries / 4, kMaxQueries);
    const int tiles = ceil_div(layer.heads, together);
    const size_t partial = partial_floats(size), tile_floats = kMaxQueries * partial;
    const size_t thread_floats = 2 * tile_floats + 2 * gathered.page_bytes() / sizeof(float);
    auto* scratch = floats_.reserve<float>(thread_floats * pool_.size());
    const float* queries = floats_of(*q.heads, batch.row_count, pool_);
    float* results = overwrite(out);

    pool_.for_each(batch.row_count * tiles, [&](int index, int thread) {
      const int row = index / tiles, first_head = index % tiles * layer.heads / tiles;
      float* merged = scratch + thread * thread_floats;
      float* next = merged + tile_floats;
      auto* page = reinterpret_cast<std::byte*>(next + tile_floats);
      std::byte* const pages[] = {page, page + gathered.page_bytes()};
      static_assert(std::size(pages) * kPageSize == kSpan);

      QueryTile tile{&gathered, pages, 0, (index % tiles + 1) * layer.heads / tiles - first_head,
                     1 / std::sqrt(static_cast<float>(size))};
      for (int i = 0; i < tile.count; ++i) {
        const size_t offset = (static_cast<size_t>(row) * layer.heads + first_head + i) * size;
        tile.q[i] = queries + offset;
        tile.out[i] = results + offset;
        float* sink = merged + i * partial;
        std::fill_n(sink, size, 0);
        sink[size] = layer.sinks[first_head + i];
        sink[size + 1] = 1;
      }
      const KeyList list = layer.keys_of(batch, row, q.chosen);
      if (list.chosen && list.chosen[0] == kNoSelection) {
        std::fill_n(tile.out[0], tile.count * size, NAN);
        return;
      }
      for (int first = 0; first < list.count; first += kSpan) {
        const int count = std::min(kSpan, list.count - first);
        for (int i = 0; i < count; ++i) {
          const auto* latent = reinterpret_cast<const uint16_t*>(layer.key(list, first + i));
          write_head(HeadPage(gathered, 0), latent, latent, pages[i / kPageSize], i % kPageSize);
        }
        std::fill_n(tile.last_key, tile.count, count - 1);
        kernels_.attend_span(tile, 0, next);
        kernels_.merge_spans(tile, next, merged);
      }
      kernels_.finish_attention(tile, merged);
      rotate(layer.rope, -batch.rows[row].position, tile.out[0], tile.count, size);
    });
  }

  std::unique_ptr<Weight> load_groups(const Tensor& matrix, int) override {
    return backend_.load(matrix);
  }

  void project_groups(const Activations& in, const Weight& weight, int groups, int rows,
                      Activations& out) override {
    const Matmul whole = prepare(pool_, in, {&weight}, rows, overwrite(out));
    const size_t group_bytes = whole.args.input_stride / groups;
    for_each_panel(pool_, whole, whole.panels, rows, [&](int panel, int first_row, int count) {
      Matmul group = whole;
      group.args.input += panel / (whole.panels / groups) * group_bytes;
      group(panel, first_row, count);
    });
  }

 private:
  Matmul matmul(const Activations& in, const Weight* weight, int rows, float* out) {
    return weight ? prepare(pool_, in, {weight}, rows, out) : Matmul{};
  }

  void store_latent(float* values, int size, const RmsNorm& norm, const Rope& rope, int position,
                    std::byte* row) const {
    kernels_.rms_norm(values, size, norm, values);
    rotate(rope, position, values, 1, size);
    // An infinite key could score minus infinity, which would pass for a mask.
    auto* out = reinterpret_cast<uint16_t*>(row);
    if (!kernels_.to_fp16(values, size, out)) std::fill_n(out, size, kFp16Nan);
  }

  void make_queries(const LatentLayer& layer, const ForwardBatch& batch, const LatentQueries& q) {
    const int rows = batch.row_count, size = layer.size();
    const Indexer& indexer = layer.indexer;
    float* heads = overwrite(*q.heads);
    float* index_heads = indexer.heads > 0 ? overwrite(*q.index_heads) : nullptr;
    run_together(pool_,
                 {matmul(*q.low_rank, layer.query_up, rows, heads),
                  matmul(*q.low_rank, indexer.query_up, rows, index_heads)},
                 rows);
    pool_.for_each_light(rows, layer.heads * size, [&](size_t row, int) {
      const Row own = batch.rows[row];
      float* first = heads + row * q.heads->width;
      for (float* head = first; head < first + q.heads->width; head += size) {
        kernels_.rms_norm(head, size, {ones_.data(), layer.query_norm.epsilon}, head);
      }
      rotate(layer.rope, own.position, first, layer.heads, size);
      if (index_heads) {
        rotate(layer.rope, own.position, index_heads + row * q.index_heads->width, indexer.heads,
               indexer.keys.size());
      }
      for (const Compressor& compressor : {layer.compressor, indexer.keys}) {
        if (compressor.closes(own.position)) close_block(layer, compressor, own);
      }
    });
  }

  void close_block(const LatentLayer& layer, const Compressor& compressor, Row closer) const {
    const int size = compressor.size(), ratio = compressor.rows.ratio;
    SoftmaxPooling pools[kMaxLatentSize];
    for (int slot = compressor.first_slot(closer.position); slot <= closer.position; ++slot) {
      const float* values =
          reinterpret_cast<float*>(layer.compressor_state.row(closer.pages, slot)) +
          compressor.first_value(slot, closer.position);
      for (int i = 0; i < size; ++i) pools[i].add(values[i], values[compressor.width() + i]);
    }
    float pooled[kMaxLatentSize];
    for (int i = 0; i < size; ++i) pooled[i] = pools[i].mean();
    store_latent(pooled, size, compressor.norm, layer.rope, closer.position + 1 - ratio,
                 compressor.rows.row(closer.pages, closer.position / ratio));
  }

  // A vector's lanes are heads, so that no sum needs reordering.
  static float score(const uint16_t* key, int size, const float* columns, const float* weights,
                     int heads) {
    constexpr int kTogether = 32;
    float values[kMaxLatentSize];
    std::transform(key, key + size, values, half_to_float);
    float total = 0;
    for (int first = 0; first < heads; first += kTogether) {
      const int count = std::min(kTogether, heads - first);
      float dots[kTogether] = {};
      for (int d = 0; d < size; ++d) {
        for (int h = 0; h < count; ++h) dots[h] += values[d] * columns[d * heads + first + h];
      }
      for (int h = 0; h < count; ++h) total += weights[first + h] * std::max(dots[h], 0.0F);
    }
    return total;
  }

  Backend& backend_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch floats_;
  const std::vector<float> ones_ = std::vector<float>(kMaxLatentSize, 1);
};

}  // namespace

std::unique_ptr<LatentOps> make_latent_ops(Backend& backend, const Kernels& kernels,
                                           ThreadPool& pool) {
  return std::make_unique<CpuLatentOps>(backend, kernels, pool);
}

}  // namespace draftline::cpu
