// Hyper-connections. The residual is four streams. A sublayer reads a weighted sum of them and its
// result is dealt back to all four, while they also flow into one another. Each row makes its own
// weights for all of that, from its streams.
#pragma once

#include <cmath>

#include "ops/backend.h"

namespace draftline {

inline constexpr int kStreams = 4;
inline constexpr int kHyperLogits = (2 + kStreams) * kStreams;

// How a row's streams x pass a sublayer whose result is y.
struct Transfer {
  float gains[kStreams];
  float flows[kStreams][kStreams];  // [from][to]

  DRAFTLINE_SHARED float next(int stream, const float (&x)[kStreams], float y) const {
    float sum = gains[stream] * y;
    for (int from = 0; from < kStreams; ++from) sum += flows[from][stream] * x[from];
    return sum;
  }
};

// What stands before a sublayer, or before the head. With rms over all streams as one vector,
//   logits[i] = scale(i) * weights[i] . rms(streams) + base[i]
// The first four give each stream's share of the input, and the rest the Transfer.
struct HyperConnection {
  const float* weights = nullptr;  // [logits()][stream][width]
  const float* scales = nullptr;   // one each for shares, gains and flows
  const float* base = nullptr;
  int iterations = 0;  // Sinkhorn's; 0 before the head, which has only shares
  float epsilon = 0;
  Norm norm;  // of the input. Its epsilon is also that of the rms.

  DRAFTLINE_SHARED int logits() const { return iterations > 0 ? kHyperLogits : kStreams; }
  DRAFTLINE_SHARED float scale(int i) const { return scales[i < 2 * kStreams ? i / kStreams : 2]; }
  DRAFTLINE_SHARED float share(float logit) const { return logistic(logit) + epsilon; }

  // A softmax over each row of flows, then scaling until rows and columns both sum to about 1.
  DRAFTLINE_SHARED Transfer transfer(const float (&logits)[kHyperLogits]) const {
    Transfer result;
    auto& a = result.flows;
    for (int i = 0; i < kStreams; ++i) {
      result.gains[i] = 2 * logistic(logits[kStreams + i]);
      const float* row = logits + (2 + i) * kStreams;
      const float peak = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
      for (int j = 0; j < kStreams; ++j) a[i][j] = expf(row[j] - peak);
      const float factor = reciprocal((a[i][0] + a[i][1]) + (a[i][2] + a[i][3]));
      for (int j = 0; j < kStreams; ++j) a[i][j] = a[i][j] * factor + epsilon;
    }
    balance_columns(a);
    for (int round = 1; round < iterations; ++round) {
      for (auto& row : a) balance(row[0], row[1], row[2], row[3]);
      balance_columns(a);
    }
    return result;
  }

 private:
  // Forty of these follow one another, and a GPU's exact division is a dozen instructions.
  DRAFTLINE_SHARED static float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
#else
    return 1 / x;
#endif
  }
  DRAFTLINE_SHARED static float logistic(float x) { return reciprocal(1 + expf(-x)); }

  DRAFTLINE_SHARED void balance(float& a, float& b, float& c, float& d) const {
    const float factor = reciprocal((a + b) + (c + d) + epsilon);
    a *= factor, b *= factor, c *= factor, d *= factor;
  }
  DRAFTLINE_SHARED void balance_columns(float (&a)[kStreams][kStreams]) const {
    for (int j = 0; j < kStreams; ++j) balance(a[0][j], a[1][j], a[2][j], a[3][j]);
  }
};

struct Streams {
  float* x;             // [rows][stream][width]
  Transfer* transfers;  // [rows], for the sublayer that is running
  float* input;         // [rows][width]: that sublayer's, before its norm
  float* work;          // [rows][width]
};

// A sublayer's result: `values`, or else the product of `weight` and `in`.
struct Outcome {
  const float* values = nullptr;
  const Activations* in = nullptr;
  const Weight* weight = nullptr;
  bool embedding = false;  // nothing came before, and every stream starts as this
};

class HyperOps {
 public:
  virtual ~HyperOps() = default;

  // Takes the streams past the sublayer that gave `y`, and through `next`: out = norm(input).
  // `mean`, if given, gets the mean of the new streams, and may be y.values.
  virtual void connect(const Outcome& y, const Streams& streams, const HyperConnection& next,
                       int rows, Activations& out, float* mean) = 0;
};

}  // namespace draftline
