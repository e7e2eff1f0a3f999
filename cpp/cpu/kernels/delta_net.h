// One head of a Gated DeltaNet. Its value columns never meet, so the matrix is kept in strips of
// columns, [strip][key][kStrip], and a strip stays in the L1 cache for a whole run of rows.
#pragma once

#include "cpu/kernels/rows.h"

namespace draftline::cpu {
namespace {

constexpr int kStrip = 32;
constexpr int kStripVectors = kStrip / kLanes;
constexpr int kDeltaRun = 16;
constexpr int kMaxDeltaSize = 128;

// q, k and v as projected, each in kMaxDeltaSize floats.
using DeltaInputs = float[3][kMaxDeltaSize];

// A row that is ready for the recurrence.
struct DeltaRow {
  DeltaInputs parts;
  float beta;
  float decay;
};

DRAFTLINE_INLINE Floats silu(Floats x) { return x / (1.0F + exponential(-x)); }

// L2 normalization, to the given length.
inline void scale_to(float length, float* x, int size) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    squares = fused(load<Floats>(x + i), load<Floats>(x + i), squares);
  }
  const float scale = over_root(length, fold(squares, plus)[0] + DeltaNet::kUnitEpsilon);
  for (int i = 0; i < size; i += kLanes) store(x + i, load<Floats>(x + i) * scale);
}

// The convolution of one head's channels, with the inputs that it still needs.
class DeltaConvolution {
 public:
  DeltaConvolution(const DeltaNet& net, int head) : size_(net.head_size) {
    for (int part = 0; part < 3; ++part) {
      const float* weights = net.convolution + net.column(part, head) * kTaps;
      for (int i = 0; i < size_; ++i) {
        for (int tap = 0; tap < kTaps; ++tap) weights_[tap][part][i] = weights[i * kTaps + tap];
      }
    }
  }

  float* input(int position, int part) { return inputs_[position % kTaps][part]; }

  void apply(int position, DeltaInputs& out) {
    for (int part = 0; part < 3; ++part) {
      for (int i = 0; i < size_; i += kLanes) {
        Floats sum{};
        DRAFTLINE_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          sum = fused(load<Floats>(weights_[tap][part] + i),
                      load<Floats>(input(position + 1 + tap, part) + i), sum);
        }
        store(out[part] + i, silu(sum));
      }
    }
  }

 private:
  static constexpr int kTaps = DeltaNet::kTaps;

  int size_;
  DeltaInputs weights_[kTaps];
  DeltaInputs inputs_[kTaps] = {};  // by position, and zero before the first
};

// Gives the convolution a position's inputs, and returns b and a. A new row is logged if a later
// pass may need it.
inline std::array<float, 2> take_inputs(const DeltaHead& job, int position,
                                        DeltaConvolution& convolution) {
  const auto& [net, recurrent_layout, slice, head, projected, out, scratch] = job;
  const int size = net.head_size;
  float* logged = net.logged(recurrent_layout, slice.state_view, head, position);
  if (position < slice.position) {
    for (int part = 0; part < 3; ++part) {
      std::memcpy(convolution.input(position, part), logged + part * size, sizeof(float) * size);
    }
    return {logged[3 * size], logged[3 * size + 1]};
  }
  const size_t index = slice.first_row + position - slice.position;
  const float* row = projected + index * net.projected_width();
  const std::array gates{row[net.gate_column(0, head)], row[net.gate_column(1, head)]};
  const bool logs = position >= slice.state_view.to - recurrent_layout.history;
  for (int part = 0; part < 3; ++part) {
    const float* values = row + net.column(part, head);
    std::memcpy(convolution.input(position, part), values, sizeof(float) * size);
    if (logs) std::memcpy(logged + part * size, values, sizeof(float) * size);
  }
  if (logs) std::memcpy(logged + 3 * size, gates.data(), sizeof gates);
  return gates;
}

inline void prepare_row(const DeltaHead& job, int position, DeltaConvolution& convolution,
                        DeltaRow& row) {
  const DeltaNet& net = job.net;
  const auto [b, a] = take_inputs(job, position, convolution);
  convolution.apply(position, row.parts);
  scale_to(1 / std::sqrt(static_cast<float>(net.head_size)), row.parts[0], net.head_size);
  scale_to(1, row.parts[1], net.head_size);
  const float x = a + net.decay_bias[job.head];
  const float softplus = std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
  row.beta = 1 / (1 + exponential(splat(-b))[0]);
  row.decay = exponential(splat(net.decay_rate[job.head] * softplus))[0];
}

// Takes a strip through one row, from `from` to `to`, which may be the same.
template <bool kOutputs>
DRAFTLINE_INLINE void advance_strip(const DeltaRow& row, int size, int column, const float* from,
                                    float* to, float* out) {
  const auto& [q, k, v] = row.parts;
  const Floats decay = splat(row.decay);
  Floats delta[kStripVectors] = {}, sums[kStripVectors] = {};
  for (int key = 0; key < size; ++key) {
    DRAFTLINE_UNROLL
    for (int j = 0; j < kStripVectors; ++j) {
      delta[j] = fused(load<Floats>(from + key * kStrip + j * kLanes), splat(k[key]), delta[j]);
    }
  }
  DRAFTLINE_UNROLL
  for (int j = 0; j < kStripVectors; ++j) {
    delta[j] = fused(-decay, delta[j], load<Floats>(v + column + j * kLanes)) * row.beta;
  }
  for (int key = 0; key < size; ++key) {
    const Floats k_key = splat(k[key]), q_key = splat(q[key]);
    DRAFTLINE_UNROLL
    for (int j = 0; j < kStripVectors; ++j) {
      const int at = key * kStrip + j * kLanes;
      const Floats m = fused(k_key, delta[j], load<Floats>(from + at) * decay);
      store(to + at, m);
      if constexpr (kOutputs) sums[j] = fused(m, q_key, sums[j]);
    }
  }
  if constexpr (kOutputs) {
    DRAFTLINE_UNROLL
    for (int j = 0; j < kStripVectors; ++j) store(out + column + j * kLanes, sums[j]);
  }
}

inline void run_delta_head(const DeltaHead& job) {
  const DeltaNet& net = job.net;
  const SequenceSlice& slice = job.slice;
  const RecurrentView& state_view = slice.state_view;
  const int size = net.head_size;
  const auto index_of = [&](int position) -> size_t {
    return slice.first_row + position - slice.position;
  };
  const auto out_of = [&](int position) {
    return job.out + index_of(position) * net.value_width() + job.head * size;
  };

  DeltaConvolution convolution(net, job.head);
  for (int position = std::max(state_view.from - job.recurrent_layout.history, 0);
       position < state_view.from; ++position) {
    take_inputs(job, position, convolution);
  }
  // Rows before state_view.to update the stored matrix, and the rest a copy.
  float* stored = net.matrix(job.recurrent_layout, state_view, job.head);
  float* matrix = state_view.to > 0 ? stored : job.scratch;
  if (state_view.from == 0) std::memset(matrix, 0, sizeof(float) * size * size);

  DeltaRow rows[kDeltaRun];
  for (int begin = state_view.from, end; begin < slice.position + slice.rows; begin = end) {
    end = end_of_run(slice, begin, kDeltaRun);
    const bool fresh = begin >= slice.position;
    for (int p = begin; p < end; ++p) prepare_row(job, p, convolution, rows[p - begin]);

    float* next = begin < state_view.to ? stored : job.scratch;
    for (int column = 0; column < size; column += kStrip) {
      for (int p = begin; p < end; ++p) {
        const float* from = (p == begin ? matrix : next) + column * size;
        float* to = next + column * size;
        if (fresh) {
          advance_strip<true>(rows[p - begin], size, column, from, to, out_of(p));
        } else {
          advance_strip<false>(rows[p - begin], size, column, from, to, nullptr);
        }
      }
    }
    matrix = next;

    for (int p = begin; fresh && p < end; ++p) {
      float* out = out_of(p);
      const float* z =
          job.projected + index_of(p) * net.projected_width() + net.column(3, job.head);
      rms_norm(out, size, net.norm, out);
      for (int i = 0; i < size; i += kLanes) {
        store(out + i, load<Floats>(out + i) * silu(load<Floats>(z + i)));
      }
    }
  }
}

}  // namespace
}  // namespace draftline::cpu
