// The arguments of DFlash2's ops: its candidate selector and its dynamic convolutions.
#pragma once

#include <array>

#include "core/error.h"
#include "ops/backend.h"
#include "ops/drafting/sequences.h"

namespace draftline {

// Each draft's best tokens, and the embeddings that score an edge from one to the next.
struct Candidates {
  int count;                  // per draft
  int rank;                   // the width of the rows below
  const float* values;        // [draft][count]
  const float* hidden;        // [draft][rank]
  const float* anchors;       // [sequence][rank], as predecessors
  const float* predecessors;  // [draft][count][rank]
  const float* successors;    // [draft][count][rank]
};

// Scores, [sequence][step][the candidate taken in the step before][candidate].
struct Lattice {
  float* scores;
  std::array<int, 4> shape;
};

// Device memory has no bounds, so a lattice of another shape would be misread without a fault.
inline void check_lattice(const Lattice& lattice, const DraftSequences& sequences, int candidates) {
  const auto [count, steps, from, to] = lattice.shape;
  if (lattice.shape != std::array{sequences.count, sequences.longest, candidates, candidates}) {
    fail(Fault::Argument, "the lattice is [", count, ", ", steps, ", ", from, ", ", to,
         "], but the sequences and candidates call for [", sequences.count, ", ", sequences.longest,
         ", ", candidates, ", ", candidates, "]");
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

}  // namespace draftline
