// The ops of the drafters' heads. Like all ops they are invariant, so a sequence's drafts do not
// depend on the other sequences in its pass.
//
// Heads that choose one draft after another work on chains. A chain is one sequence's drafts, and a
// link is the nth draft of every chain at once. Arrays have a row "per draft" or "per chain".
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/error.h"
#include "ops/backend.h"

namespace draftline {

inline constexpr int kMaxTopK = 4096;

// At least one draft, in adjacent rows.
struct DraftSequence {
  int32_t first_draft;
  int32_t drafts;
};

// As in a ForwardBatch, the counts fix launch shapes and only the host writes the arrays.
struct DraftSequences {
  int count;
  int longest;
  const DraftSequence* spans;
  const int32_t* anchors;  // per chain: the token before its first draft
};

// Ops leave the rows of a chain that has ended as they are.
struct DraftStep {
  DraftSequences sequences;
  int index;

  // Negative if the chain has ended.
  DRAFTLINE_SHARED int draft(int sequence) const {
    const DraftSequence span = sequences.spans[sequence];
    return index < span.drafts ? span.first_draft + index : -1;
  }
};

// Where drafts go, and the noise that they are drawn with.
struct DraftSlots {
  const SamplingRow*
      sampling_rows;  // per draft; only the temperature, seed, position and slot are used
  int32_t* tokens;
};

// The greatest of these is the keyed draw. They are the tempered scores times the temperature,
// which keeps their order and needs no pass to find the best logit.
DRAFTLINE_SHARED float noisy_score(float logit, float temperature, uint64_t key, int32_t token) {
  return temperature > 0 ? fmaf(temperature, gumbel(noise_bits(key, token)), logit) : logit;
}

// What follows a small product y, with g a row of `given`, s the state and u = y + g.
struct RnnCell {
  enum class Kind {
    Sigmoid,  // s = out = sigmoid(u); the state has a row per draft
    Silu,     // s = out = silu(u)
    Gate,     // out = sigmoid(u) * s
    Rnn,      // s = lerp(tanh(u1), s, sigmoid(u0)), out = tanh(u2)
    Gru,      // s = out = lerp(tanh(y2 + sigmoid(u0) * g2), s, sigmoid(u1)); g is per chain
  };

  Kind kind;
  int width;
  const float* bias;         // added to y; may be null
  const float* precomputed;  // per draft, gates() * width; null for zeros
  float* state;              // per chain; the recurrent kinds read it as zero in the first link

  DRAFTLINE_SHARED int gates() const { return kind == Kind::Rnn || kind == Kind::Gru ? 3 : 1; }
};

DRAFTLINE_SHARED float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Updates one column of the state and returns that of the output. `y` has it for each gate.
DRAFTLINE_SHARED float apply_cell(const RnnCell& cell, bool first_step, int sequence, int draft,
                                  int column, const float (&y)[3]) {
  using Kind = RnnCell::Kind;
  const size_t precomputed_row = cell.kind == Kind::Gru ? sequence : draft;
  const size_t state_row = cell.kind == Kind::Sigmoid ? draft : sequence;
  float biased[3] = {}, precomputed[3] = {};
  for (int gate = 0; gate < 3; ++gate) {
    if (gate >= cell.gates()) continue;
    const int at = gate * cell.width + column;
    biased[gate] = y[gate] + (cell.bias ? cell.bias[at] : 0);
    if (cell.precomputed)
      precomputed[gate] = cell.precomputed[precomputed_row * cell.gates() * cell.width + at];
  }
  float& state = cell.state[state_row * cell.width + column];
  const float before = first_step ? 0 : state;
  const float opening = sigmoid(biased[0] + precomputed[0]);
  switch (cell.kind) {
    case Kind::Sigmoid:
      return state = opening;
    case Kind::Silu:
      return state = opening * (biased[0] + precomputed[0]);
    case Kind::Gate:
      return opening * state;
    case Kind::Rnn:
      state = opening * before + (1 - opening) * tanhf(biased[1] + precomputed[1]);
      return tanhf(biased[2] + precomputed[2]);
    case Kind::Gru:
      break;
  }
  const float keep = sigmoid(biased[1] + precomputed[1]);
  return state = keep * before + (1 - keep) * tanhf(biased[2] + opening * precomputed[2]);
}

// The logits that a link is drawn from.
struct DraftStepLogits {
  float* logits;          // per draft
  int columns;            // of the logits
  const int32_t* ids;     // the token of each column; null if they are the same
  const float* addition;  // per chain, for each column; may be null

  DRAFTLINE_SHARED int32_t token(int column) const { return ids ? ids[column] : column; }
};

// How a drawn token enters the next link: as its row of `table`, in both forms, per chain.
struct PreviousEmbedding {
  const Weight* table;  // null if it does not
  float* floats;
  Activations* rows;
};

// A few columns of the logits, chosen for each chain, and a two-layer projector that corrects them.
struct CandidatePool {
  const Weight* down;
  const float* precomputed;  // per draft
  const int32_t* columns;    // [chain][count]
  const float* rows;         // [chain][count][down->outputs], of the second layer
  int count;
  // Another product of the same input rides along, which saves a link one launch.
  const Weight* aside;
  float* aside_out;  // per chain
};

// Each draft's best tokens, and what scores a step from one to the next.
struct Candidates {
  int count;                  // per draft
  int rank;                   // the width of the rows below
  const float* values;        // [draft][count]
  const float* hidden;        // [draft][rank]
  const float* anchors;       // [chain][rank], as predecessors
  const float* predecessors;  // [draft][count][rank]
  const float* successors;    // [draft][count][rank]
};

// Scores, [chain][link][the candidate taken in the link before][candidate].
struct Lattice {
  float* scores;
  std::array<int, 4> shape;
};

// Device memory has no bounds, so a lattice of another shape would be misread without a fault.
inline void check_lattice(const Lattice& lattice, const DraftSequences& sequences, int candidates) {
  const auto [count, steps, from, to] = lattice.shape;
  if (lattice.shape != std::array{sequences.count, sequences.longest, candidates, candidates}) {
    fail(Fault::Argument, "the lattice is [", count, ", ", steps, ", ", from, ", ", to,
         "], but the chains and candidates call for [", sequences.count, ", ", sequences.longest,
         ", ", candidates, ", ", candidates, "]");
  }
}

inline void check_top_k(int k, int columns) {
  if (k < 1 || k > columns || k > kMaxTopK) {
    fail(Fault::Argument, "cannot take the top ", k, " of ", columns, " values");
  }
}

// A pair of causal convolutions along each block of rows, around a sublayer. Side 0 is for its
// input and side 1 for its output:
//   conv(y)[r][c] = sum over t of (base[side][t][c] + delta[r][side][t][c / group]) * y[r - t][c]
// where delta = projection(the sublayer's input), and rows before the block's first are zero.
struct Convolution {
  const Weight* projection = nullptr;
  const float* base = nullptr;
  int taps = 0;
  int group = 0;
  float* deltas = nullptr;  // [rows][projection->outputs], kept from one side for the other
};

class DraftOps {
 public:
  virtual ~DraftOps() = default;

  // out = cell(weight(in)), per chain. `out` may be null.
  virtual void project_cell(const Activations& in, const Weight& weight, const RnnCell& cell,
                            const DraftStep& step, Activations* out) = 0;

  // Adds to the logits in place, draws from them, and feeds the token back. Ties go to
  // the lowest token, and a NaN wins only among NaNs.
  virtual void sample_draft_step(const DraftStepLogits& logits, const DraftStep& step,
                                 const DraftSlots& slots,
                                 const PreviousEmbedding& prev_embedding) = 0;

  // The same among a pool's columns, which are tokens. Chain c's ith gets the addition
  // pool.rows[c][i] . silu(pool.down(in[c]) + pool.given[the link's draft]).
  virtual void sample_from_pool(const Activations& in, const CandidatePool& pool, float* logits,
                                int columns, const DraftStep& step, const DraftSlots& slots,
                                const PreviousEmbedding& prev_embedding) = 0;

  // out[c] = the greatest of chain c's rows from `link` on, by column; minus infinity without any
  virtual void max_from_step(const float* logits, int columns, const DraftStep& step,
                             float* out) = 0;

  // Each row's k best (id, value) pairs, in the order of rank_of.
  virtual void top_k(const float* logits, int rows, int columns, int k, int32_t* ids,
                     float* values) = 0;

  // score[a][b] = values[b] + sum(predecessors[a] * hidden * successors[b]). Every predecessor in a
  // chain's first link is its anchor.
  virtual void score_edges(const Candidates& candidates, const DraftSequences& sequences,
                           const Lattice& lattice) = 0;

  // Follows each chain from its first link, drawing among the `count` candidates in `ids` by the
  // scores from the one last taken. Ties go to the first candidate.
  virtual void walk(const Lattice& lattice, const int32_t* ids, int count,
                    const DraftSequences& sequences, const DraftSlots& slots) = 0;

  // out = side 0 of `in`, whose rows are in blocks of `block`
  virtual void convolve_input(const Activations& in, const Convolution& convolution, int rows,
                              int block, Activations& out) = 0;

  // x += side 1 of linear(in)
  virtual void convolve_output(const Activations& in, const Linear& linear,
                               const Convolution& convolution, int rows, int block, float* x) = 0;
};

}  // namespace draftline
