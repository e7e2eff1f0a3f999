// The recurrent cells and activations that follow the small matmuls of DSpark's and Domino's heads.
#pragma once

#include <cmath>
#include <cstddef>

#include "core/portable.h"

namespace draftline {

// y is the matmul's output, g a row of `precomputed`, s the state, and u = y + g.
struct RnnCell {
  enum class Kind {
    Sigmoid,  // s = out = sigmoid(u); the state has a row per draft
    Silu,     // s = out = silu(u)
    Gate,     // out = sigmoid(u) * s
    Rnn,      // s = lerp(tanh(u1), s, sigmoid(u0)), out = tanh(u2)
    Gru,      // s = out = lerp(tanh(y2 + sigmoid(u0) * g2), s, sigmoid(u1)); g is per sequence
  };

  Kind kind;
  int width;
  const float* bias;         // added to y; may be null
  const float* precomputed;  // per draft, gates() * width; null for zeros
  float* state;              // per sequence; the recurrent kinds read it as zero in the first step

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
  const float first_gate = sigmoid(biased[0] + precomputed[0]);
  switch (cell.kind) {
    case Kind::Sigmoid:
      return state = first_gate;
    case Kind::Silu:
      return state = first_gate * (biased[0] + precomputed[0]);
    case Kind::Gate:
      return first_gate * state;
    case Kind::Rnn:
      state = first_gate * before + (1 - first_gate) * tanhf(biased[1] + precomputed[1]);
      return tanhf(biased[2] + precomputed[2]);
    case Kind::Gru:
      break;
  }
  const float keep = sigmoid(biased[1] + precomputed[1]);
  return state = keep * before + (1 - keep) * tanhf(biased[2] + first_gate * precomputed[2]);
}

}  // namespace draftline
