// The optional ops of draft heads: DSpark's, Domino's and DFlash2's. ops/drafting/ has the types
// that they take. Like all ops they are batch-invariant, so a sequence's drafts do not depend on
// the other sequences in its batch.
#pragma once

#include <cstdint>

#include "core/error.h"
#include "ops/backend.h"
#include "ops/drafting/dflash2.h"
#include "ops/drafting/rnn_cell.h"
#include "ops/drafting/sequences.h"

namespace draftline {

inline constexpr int kMaxTopK = 4096;

// The logits that a step is drawn from.
struct DraftStepLogits {
  float* logits;          // [draft][columns]
  int columns;            // of the logits
  const int32_t* ids;     // the token of each column; null if they are the same
  const float* addition;  // [sequence][columns], added to the logits; may be null

  DRAFTLINE_SHARED int32_t token(int column) const { return ids ? ids[column] : column; }
};

// The embedding of the token just sampled, per sequence, which the next draft step reads.
struct PreviousEmbedding {
  const Weight* table;  // null if the head reads none
  float* floats;        // [sequence][table->inputs]
  Activations* rows;    // `floats`, as a matmul's input
};

// Domino's candidate tokens, `count` for each sequence, and the two-layer MLP that corrects their
// logits.
struct CandidatePool {
  const Weight* down;        // the first layer
  const float* precomputed;  // [draft][down->outputs], added to the first layer's output
  const int32_t* columns;    // [sequence][count]
  const float* rows;         // [sequence][count][down->outputs], of the second layer
  int count;
  // A second matmul of the same input, fused in to save a kernel launch in each step.
  const Weight* extra;
  float* extra_out;  // [sequence][extra->outputs]
};

inline void check_top_k(int k, int columns) {
  if (k < 1 || k > columns || k > kMaxTopK) {
    fail(Fault::Argument, "cannot take the top ", k, " of ", columns, " values");
  }
}

class DraftOps {
 public:
  virtual ~DraftOps() = default;

  // out = cell(weight(in)), per sequence. `out` may be null.
  virtual void project_cell(const Activations& in, const Weight& weight, const RnnCell& cell,
                            const DraftStep& step, Activations* out) = 0;

  // Adds to the logits in place, samples from them, and embeds the token. Ties go to
  // the lowest token, and a NaN wins only among NaNs.
  virtual void sample_draft_step(const DraftStepLogits& logits, const DraftStep& step,
                                 const DraftSlots& slots,
                                 const PreviousEmbedding& prev_embedding) = 0;

  // sample_draft_step over a pool's columns, which are tokens. Sequence c's ith gets the addition
  // pool.rows[c][i] . silu(pool.down(in[c]) + pool.precomputed[the step's draft]).
  virtual void sample_from_pool(const Activations& in, const CandidatePool& pool, float* logits,
                                int columns, const DraftStep& step, const DraftSlots& slots,
                                const PreviousEmbedding& prev_embedding) = 0;

  // out[c][column] = the greatest logit in that column among sequence c's drafts from `step` on, or
  // minus infinity if there are none.
  virtual void max_from_step(const float* logits, int columns, const DraftStep& step,
                             float* out) = 0;

  // Each row's k best (id, value) pairs, in the order of rank_of.
  virtual void top_k(const float* logits, int rows, int columns, int k, int32_t* ids,
                     float* values) = 0;

  // score[a][b] = values[b] + sum(predecessors[a] * hidden * successors[b]). Every predecessor in a
  // sequence's first step is its anchor.
  virtual void score_edges(const Candidates& candidates, const DraftSequences& sequences,
                           const Lattice& lattice) = 0;

  // Follows each sequence from its first step, drawing among the `count` candidates in `ids` by the
  // scores from the one last taken. Ties go to the first candidate.
  virtual void walk(const Lattice& lattice, const int32_t* ids, int count,
                    const DraftSequences& sequences, const DraftSlots& slots) = 0;

  // DFlash2's convolution before a sublayer: out = conv(in), along each block of `block` rows. It
  // also leaves in convolution.deltas the coefficients that convolve_output() reads.
  virtual void convolve_input(const Activations& in, const Convolution& convolution, int rows,
                              int block, Activations& out) = 0;

  // DFlash2's convolution after a sublayer: x += conv(linear(in))
  virtual void convolve_output(const Activations& in, const Linear& linear,
                               const Convolution& convolution, int rows, int block, float* x) = 0;
};

}  // namespace draftline
