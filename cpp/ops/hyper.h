// The optional ops of DeepSeek-V4's hyper-connections (mHC). The residual is four streams. A
// sublayer reads their sum under the `pre` weights, its output is added to each under the `post`
// weights, and the `comb` matrix mixes the streams. Each row computes all three from its streams.
#pragma once

#include <cmath>

#include "ops/backend.h"

namespace draftline {

inline constexpr int kStreams = 4;
inline constexpr int kHyperLogits = (2 + kStreams) * kStreams;

// One row's weights for updating its streams x with a sublayer's output y.
struct MixingWeights {
  float post[kStreams];
  float comb[kStreams][kStreams];  // [from][to]

  DRAFTLINE_SHARED float next(int stream, const float (&x)[kStreams], float y) const {
    float sum = post[stream] * y;
    for (int from = 0; from < kStreams; ++from) sum += comb[from][stream] * x[from];
    return sum;
  }
};

// Sinkhorn's iterations are some forty dependent divisions, so a back end may supply a faster one.
struct ExactMath {
  DRAFTLINE_SHARED static float reciprocal(float x) { return 1 / x; }
};

// The connection before a sublayer or the LM head. With rms over all streams as one vector,
//   logits[i] = scale(i) * weights[i] . rms(streams) + base[i]
// The first four logits give `pre`, the next four `post`, and the last sixteen `comb`.
struct HyperConnection {
  const float* weights = nullptr;  // [logits()][stream][width]
  const float* scales = nullptr;   // one each for pre, post and comb
  const float* base = nullptr;
  int iterations = 0;  // Sinkhorn's; 0 before the LM head, which has only `pre`
  float epsilon = 0;
  RmsNorm norm;  // of the input. Its epsilon is also that of the rms.

  DRAFTLINE_SHARED int logits() const { return iterations > 0 ? kHyperLogits : kStreams; }
  DRAFTLINE_SHARED float scale(int i) const { return scales[i < 2 * kStreams ? i / kStreams : 2]; }
  template <typename Math = ExactMath>
  DRAFTLINE_SHARED float pre(float logit) const {
    return logistic<Math>(logit) + epsilon;
  }

  // `comb` is a softmax over each row, then Sinkhorn's scaling until rows and columns both sum to
  // about 1.
  template <typename Math = ExactMath>
  DRAFTLINE_SHARED MixingWeights mixing_weights(const float (&logits)[kHyperLogits]) const {
    MixingWeights result;
    auto& a = result.comb;
    for (int i = 0; i < kStreams; ++i) {
      result.post[i] = 2 * logistic<Math>(logits[kStreams + i]);
      const float* row = logits + (2 + i) * kStreams;
      const float peak = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
      for (int j = 0; j < kStreams; ++j) a[i][j] = expf(row[j] - peak);
      const float factor = Math::reciprocal((a[i][0] + a[i][1]) + (a[i][2] + a[i][3]));
      for (int j = 0; j < kStreams; ++j) a[i][j] = a[i][j] * factor + epsilon;
    }
    balance_columns<Math>(a);
    for (int round = 1; round < iterations; ++round) {
      for (auto& row : a) balance<Math>(row[0], row[1], row[2], row[3]);
      balance_columns<Math>(a);
    }
    return result;
  }

 private:
  template <typename Math>
  DRAFTLINE_SHARED static float logistic(float x) {
    return Math::reciprocal(1 + expf(-x));
  }

  template <typename Math>
  DRAFTLINE_SHARED void balance(float& a, float& b, float& c, float& d) const {
    const float factor = Math::reciprocal((a + b) + (c + d) + epsilon);
    a *= factor, b *= factor, c *= factor, d *= factor;
  }
  template <typename Math>
  DRAFTLINE_SHARED void balance_columns(float (&a)[kStreams][kStreams]) const {
    for (int j = 0; j < kStreams; ++j) balance<Math>(a[0][j], a[1][j], a[2][j], a[3][j]);
  }
};

struct ResidualStreams {
  float* x;               // [rows][stream][width]
  MixingWeights* mixing;  // [rows], for the sublayer that is running
  float* input;           // [rows][width]: that sublayer's, before its norm
  float* work;            // [rows][width]
};

// A sublayer's output: `values`, or else the matmul of `weight` and `in`.
struct SublayerOutput {
  const float* values = nullptr;
  const Activations* in = nullptr;
  const Weight* weight = nullptr;
  bool embedding = false;  // nothing came before, and every stream starts as this
};

class HyperOps {
 public:
  virtual ~HyperOps() = default;

  // Updates the streams with `y`, then applies `next` to get the next input: out = norm(input).
  // `mean`, if given, gets the mean of the new streams, and may be y.values.
  virtual void connect(const SublayerOutput& y, const ResidualStreams& streams,
                       const HyperConnection& next, int rows, Activations& out, float* mean) = 0;
};

}  // namespace draftline
