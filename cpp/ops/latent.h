// The optional ops of DeepSeek-V4's compressed sparse attention. One fp16 latent row is both key
// and value for every head. A query sees a sliding window with a row for each position, and older
// text through compressed rows, each pooled from a block of positions. It sees all compressed rows,
// or the top-k that an indexer scores highest.
//
// All state is in AuxCaches, including the compressor state: the projections that a block will pool
// once it is complete. So the state after n tokens depends on them alone, and a rewind copies
// nothing. Nothing is clamped: a row that fp16 cannot hold makes the rows that see it non-finite.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>

#include "ops/backend.h"

namespace draftline {

inline constexpr int kMaxLatentSize = 512;
inline constexpr int kMaxIndexValues = 1 << 15;  // in all of a row's index queries

// A row's first selected index, if one of the indexer's scores for it was not finite.
inline constexpr int32_t kNoSelection = -1;

// RoPE for the adjacent pair at `column` of a vector of `size`. Only its last pairs rotate.
struct RopePair {
  DRAFTLINE_SHARED RopePair(const Rope& rope, int size, int column, int position) {
    const int pair = rope.pairs - (size - column) / 2;
    if (pair < 0 || column >= size) return;
    const float angle = static_cast<float>(position) * rope.frequencies[pair];
    cosine = cosf(angle), sine = sinf(angle);
  }

  DRAFTLINE_SHARED void apply(float& x, float& y) const {
    const float rotated = x * cosine - y * sine;
    y = x * sine + y * cosine;
    x = rotated;
  }

  float cosine = 1, sine = 0;
};

// One channel's softmax-weighted mean, computed as an online softmax.
struct SoftmaxPooling {
  DRAFTLINE_SHARED void add(float value, float score) {
    const float new_max = fmaxf(peak, score);
    const float rescale = expf(peak - new_max), weight = expf(score - new_max);
    sum = sum * rescale + weight * value;
    total = total * rescale + weight;
    peak = new_max;
  }
  DRAFTLINE_SHARED float mean() const { return sum / total; }

  float peak = -INFINITY, sum = 0, total = 0;
};

// The last position of a block closes it: its slots are pooled, normalized, and rotated to the
// block's first position. In a row of the compressor state, width() values from `column` are
// followed by as many scores. If blocks overlap, the first half of each is for the next block, and
// the second for its own.
struct Compressor {
  AuxCache rows{};  // with no row_bytes, there is no compressor. The ratio is a multiple of 4.
  RmsNorm norm;
  int column = 0;
  bool overlaps = false;

  DRAFTLINE_SHARED int size() const { return rows.row_bytes / 2; }
  DRAFTLINE_SHARED int width() const { return overlaps ? 2 * size() : size(); }
  DRAFTLINE_SHARED int slots() const { return overlaps ? 2 * rows.ratio : rows.ratio; }
  DRAFTLINE_SHARED int visible(int position) const {
    return size() > 0 ? (position + 1) / rows.ratio : 0;
  }
  DRAFTLINE_SHARED bool closes(int position) const {
    return size() > 0 && (position + 1) % rows.ratio == 0;
  }
  // For the block that `closer` closes. A slot is a position.
  DRAFTLINE_SHARED int first_slot(int closer) const {
    return closer < slots() ? 0 : closer + 1 - slots();
  }
  DRAFTLINE_SHARED int first_value(int slot, int closer) const {
    return overlaps && closer - slot < rows.ratio ? column + size() : column;
  }
};

// Compressed row n scores the sum over heads h of weight[h] * max(0, query[h] . keys[n]).
struct Indexer {
  int heads = 0;  // a multiple of 4; with none, there is no indexer
  int top_k = 0;
  int most_keys = 0;  // that the context holds; a drafting model may run past it
  const Weight* query_up = nullptr;
  Compressor keys;

  DRAFTLINE_SHARED bool excludes(int position) const { return keys.visible(position) > top_k; }
  DRAFTLINE_SHARED int candidates(int position) const {
    return keys.visible(position) < most_keys ? keys.visible(position) : most_keys;
  }
};

// What a row attends to, in order: `recent` window rows from `first`, then compressed rows.
struct KeyList {
  PageTable pages;
  int first;
  int recent;
  int count;
  const int32_t* chosen;  // null for all of them
};

struct LatentLayer {
  int heads = 0;
  Rope rope;
  const float* sinks = nullptr;  // [head]: the score of a key whose value is zero

  // window[p] = rope(latent_norm(latent(in)))
  AuxCache window{};
  bool causal = true;  // if not, a row sees its whole slice and the first row's window
  const Weight* latent = nullptr;
  RmsNorm latent_norm;

  // A head's query is rope(rms(its part of query_up(query_norm(query_down(in))))).
  const Weight* query_down = nullptr;
  RmsNorm query_norm;
  const Weight* query_up = nullptr;

  // compressor_state[p] = compressing(in) + position_bias[p % ratio]. The matrix's remaining
  // outputs are the indexer's head weights.
  const Weight* compressing = nullptr;
  const float* position_bias = nullptr;
  AuxCache compressor_state{};
  Compressor compressor;
  Indexer indexer;

  DRAFTLINE_SHARED int size() const { return window.row_bytes / 2; }
  DRAFTLINE_SHARED int compressor_state_width() const { return compressor_state.row_bytes / 4; }

  DRAFTLINE_SHARED KeyList keys_of(const ForwardBatch& batch, int row,
                                   const int32_t* chosen) const {
    const Row own = batch.rows[row];
    int viewer = own.position, last = own.position;
    if (!causal) {
      const SequenceSlice* slice = batch.slices;
      while (row >= slice->first_row + slice->rows) ++slice;
      viewer = slice->position, last = viewer + slice->rows - 1;
    }
    const int first = window.window > 0 && viewer >= window.window ? viewer - window.window + 1 : 0;
    const int recent = last - first + 1;
    if (indexer.excludes(own.position)) {
      return {own.pages, first, recent, recent + indexer.top_k, chosen + row * indexer.top_k};
    }
    return {own.pages, first, recent, recent + compressor.visible(own.position), nullptr};
  }

  DRAFTLINE_SHARED const std::byte* key(const KeyList& list, int index) const {
    if (index < list.recent) return window.row(list.pages, list.first + index);
    index -= list.recent;
    return compressor.rows.row(list.pages, list.chosen ? list.chosen[index] : index);
  }
};

// What passes between the ops, for the most rows of a pass.
struct LatentQueries {
  Activations* low_rank = nullptr;
  Activations* heads = nullptr;
  Activations* index_heads = nullptr;
  float* index_weights = nullptr;  // [row][index head]
  int32_t* chosen = nullptr;       // [row][top_k]
};

class LatentOps {
 public:
  virtual ~LatentOps() = default;

  // Stores each row's latent and compressor state, closes the blocks that end with it, and makes
  // its queries. A layer without query_down only stores window rows, and skips a row that has no
  // pages.
  virtual void project(const Activations& in, const LatentLayer& layer, const ForwardBatch& batch,
                       const LatentQueries& q) = 0;

  // q.chosen = the top_k best compressed rows in ascending order, for each row that sees more than
  // that. Ties go to the lower index. After a score that is not finite, the row's first entry is
  // kNoSelection, for which attend() gives NaN.
  virtual void select_top_k(const Indexer& indexer, const ForwardBatch& batch,
                            const LatentQueries& q) = 0;

  // out = softmax(q . keys / sqrt(size), sink) . keys, rotated back from the row's position
  virtual void attend(const LatentLayer& layer, const ForwardBatch& batch, const LatentQueries& q,
                      Activations& out) = 0;

  // A matrix whose outputs, a multiple of 32 to a group, each read their own group of inputs.
  // The result suits only project_groups.
  virtual std::unique_ptr<Weight> load_groups(const Tensor& matrix, int groups) = 0;
  virtual void project_groups(const Activations& in, const Weight& weight, int groups, int rows,
                              Activations& out) = 0;
};

}  // namespace draftline
