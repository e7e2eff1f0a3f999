// The optional ops of recurrent layers. RecurrentView (ops/batch.h) says how they treat the state.
#pragma once

#include "ops/backend.h"

namespace draftline {

// A Gated DeltaNet. Each row is projected to q, k, v, z, b and a. The first three are convolved
// over the last kTaps positions, channel by channel, and go through SiLU; then each q and k head is
// divided by sqrt(sum of squares + kUnitEpsilon). Value head h reads key head key_head(h) and has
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
  // Qwen3-Next's order: the value heads that share a key head are adjacent, and the last outputs
  // are not all b and then all a, but b and a for one such group after another.
  bool grouped = false;

  DRAFTLINE_SHARED int group_size() const { return value_heads / key_heads; }
  DRAFTLINE_SHARED int key_head(int head) const {
    return grouped ? head / group_size() : head % key_heads;
  }
  DRAFTLINE_SHARED int key_width() const { return key_heads * head_size; }
  DRAFTLINE_SHARED int value_width() const { return value_heads * head_size; }
  DRAFTLINE_SHARED int projected_width() const {
    return 2 * (key_width() + value_width() + value_heads);
  }
  // Where a value head finds its q, k, v or z (parts 0 to 3) among the projections' outputs.
  DRAFTLINE_SHARED int column(int part, int head) const {
    return part < 2 ? part * key_width() + key_head(head) * head_size
                    : 2 * key_width() + (part - 2) * value_width() + head * head_size;
  }
  // Where a value head finds its b (gate 0) or a (gate 1) among the projections' outputs.
  DRAFTLINE_SHARED int gate_column(int gate, int head) const {
    const int run = grouped ? group_size() : value_heads;
    return 2 * (key_width() + value_width()) + (2 * (head / run) + gate) * run + head % run;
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

// LFM2's gated short convolution. Each row is projected to b, c and x, and then, channel by
// channel,
//
//   out = c * (b * x, convolved over the last kTaps positions)
//
// It has no state but the log, which holds b * x. Positions before 0 count as zero.
struct ShortConvolution {
  static constexpr int kTaps = 3;

  int width;
  Linear projection;    // its outputs are b, c and x, each `width` long
  const float* kernel;  // [width][kTaps], the oldest first

  // Takes `Channels` channels from `first` on through the rows of a slice. projected(row, column)
  // reads the projection's output, and store(row, channel, value) takes a result. Only these
  // channels of the log are touched, and all reads precede all writes.
  template <int Channels, typename Projected, typename Store>
  DRAFTLINE_SHARED void run(const RecurrentLayout& recurrent_layout, const SequenceSlice& slice,
                            int first, const Projected& projected, const Store& store) const {
    const auto logged = [&](int position) {
      return reinterpret_cast<float*>(recurrent_layout.input(slice.state_view, position)) + first;
    };
    float older[Channels], old[Channels];
    for (int i = 0; i < Channels; ++i) {
      older[i] = slice.position > 1 ? logged(slice.position - 2)[i] : 0;
      old[i] = slice.position > 0 ? logged(slice.position - 1)[i] : 0;
    }
    for (int r = 0; r < slice.rows; ++r) {
      const int row = slice.first_row + r, position = slice.position + r;
      for (int i = 0; i < Channels; ++i) {
        const int channel = first + i;
        const float* taps = kernel + channel * kTaps;
        const float now = projected(row, channel) * projected(row, 2 * width + channel);
        const float sum = taps[0] * older[i] + taps[1] * old[i] + taps[2] * now;
        store(row, channel, projected(row, width + channel) * sum);
        older[i] = old[i];
        old[i] = now;
      }
      if (position < slice.state_view.to - recurrent_layout.history) continue;
      float* entry = logged(position);
      for (int i = 0; i < Channels; ++i) entry[i] = old[i];
    }
  }

  RecurrentLayout recurrent_layout() const { return {0, sizeof(float) * width, kTaps - 1}; }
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

  // `out` is convolution.width wide.
  virtual void short_convolution(const Activations& in, const ShortConvolution& convolution,
                                 const RecurrentLayout& recurrent_layout, const ForwardBatch& batch,
                                 Activations& out) = 0;
};

}  // namespace draftline
