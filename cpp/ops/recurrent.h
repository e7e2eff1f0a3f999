// The optional ops of recurrent layers. RecurrentView (ops/batch.h) says how they treat the state.
#pragma once

#include "ops/backend.h"

namespace draftline {

// A Gated DeltaNet. Each row is projected to q, k, v, z, b and a. The first three are convolved
// over the last kTaps positions, channel by channel, and go through SiLU; then each q and k head is
// divided by sqrt(sum of squares + kUnitEpsilon). Value head h reads key head h % key_heads and has
// a matrix M, of keys by values, that starts at zero:
//
//   M = exp(decay_rate * softplus(a + decay_bias)) * M
//   M = M + k * (logistic(b) * (v - M^T k))^T
//   out = norm(M^T q / sqrt(head_size)) * silu(z)
struct DeltaNet {
  static constexpr int kTaps = 4;
  static constexpr float kUnitEpsilon = 1e-6F;

  int key_heads;
  int value_heads;
  int head_size;  // 32, 64 or 128
  // Side by side, their outputs are q, k, v, z, b and a. Those without a weight are skipped.
  Linear projections[4];
  const float* convolution;  // [q, k and v channels][kTaps], the oldest first
  const float* decay_rate;   // [value_heads]
  const float* decay_bias;   // [value_heads]
  RmsNorm norm;

  DRAFTLINE_SHARED int key_width() const { return key_heads * head_size; }
  DRAFTLINE_SHARED int value_width() const { return value_heads * head_size; }
  DRAFTLINE_SHARED int projected_width() const {
    return 2 * (key_width() + value_width() + value_heads);
  }
  // Where a value head finds its q, k, v or z (parts 0 to 3) among the projections' outputs.
  DRAFTLINE_SHARED int column(int part, int head) const {
    return part < 2 ? part * key_width() + head % key_heads * head_size
                    : 2 * key_width() + (part - 2) * value_width() + head * head_size;
  }
  // Where a value head finds its b (gate 0) or a (gate 1) among the projections' outputs.
  DRAFTLINE_SHARED int gate_column(int gate, int head) const {
    return 2 * (key_width() + value_width()) + gate * value_heads + head;
  }

  // Each value head logs q, k, v, b and a as projected, and two floats of padding. Its own copy of
  // q and k lets it read and write the log without waiting for any other head.
  DRAFTLINE_SHARED int logged_floats() const { return 3 * head_size + 4; }
  DRAFTLINE_SHARED float* logged(const RecurrentLayout& recurrent_layout,
                                 const RecurrentView& state_view, int head, int position) const {
    return reinterpret_cast<float*>(recurrent_layout.input(state_view, position)) +
           head * logged_floats();
  }
  // A head's matrix M, in a layout that the back end chooses.
  DRAFTLINE_SHARED float* matrix(const RecurrentLayout& recurrent_layout,
                                 const RecurrentView& state_view, int head) const {
    return reinterpret_cast<float*>(recurrent_layout.state(state_view)) +
           head * head_size * head_size;
  }
  RecurrentLayout recurrent_layout() const {
    return {sizeof(float) * value_width() * head_size,
            sizeof(float) * value_heads * logged_floats(), kTaps - 1};
  }
};

// The end of the run of at most `most` rows that starts at `position`. A run is all logged rows or
// all new ones, and stops where the state is to be stored.
DRAFTLINE_SHARED int end_of_run(const SequenceSlice& slice, int position, int most) {
  int end = position < slice.position ? slice.position : slice.position + slice.rows;
  if (position < slice.state_view.to && slice.state_view.to < end) end = slice.state_view.to;
  return position + most < end ? position + most : end;
}

class RecurrentOps {
 public:
  virtual ~RecurrentOps() = default;

  // `out` is value_width() wide. A back end may read the recurrent state while earlier ops still
  // run (PDL on CUDA), so a layer must run at most once for each upload of a batch.
  virtual void delta_net(const Activations& in, const DeltaNet& net,
                         const RecurrentLayout& recurrent_layout, const ForwardBatch& batch,
                         Activations& out) = 0;

  // Advances the state of slices that have no rows, by replaying their logged inputs.
  virtual void replay_log(const DeltaNet& net, const RecurrentLayout& recurrent_layout,
                          const ForwardBatch& batch) = 0;
};

}  // namespace draftline
