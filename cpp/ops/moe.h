// The optional ops of mixture-of-experts (MoE) layers. A router picks top_k gated MLPs for each
// row, and their outputs are summed from the best-scoring expert down, then the shared expert's.
// Rows that picked the same expert share a matmul, which changes no row's bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <span>

#include "ops/backend.h"

namespace draftline {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerToken = 16;

// One matrix per expert, stacked in a tall one. `stride` and `first`, in rows, are multiples of 32.
struct ExpertMatrix {
  const Weight* weight = nullptr;
  int stride = 0;
  int first = 0;
  const float* bias = nullptr;  // for every output of the tall matrix

  int first_output(int expert) const { return first + expert * stride; }
};

class ExpertCache;  // ops/offload.h

// Each expert computes down(gating(gate(in), up(in))).
struct Experts {
  int count = 0;
  int width = 0;  // between gate and down
  ExpertMatrix gate, up, down;
  GluActivation gating;
  ExpertCache* cache = nullptr;  // if the matrices are offloaded
  int cache_layer = 0;           // which of that cache's layers this is
};

// How a router logit becomes a score. Routing weights are the top-k scores, normalized to sum to 1.
enum class Scoring { Softmax, SqrtSoftplus, Sigmoid };

// The logits are weight(norm(x)) + logit_bias.
struct Router {
  // From load_router, with an output for each expert. If there is one more, its logistic is the
  // shared expert's weight, which otherwise is 1.
  const Weight* weight = nullptr;
  RmsNorm norm;
  int top_k = 0;
  Scoring scoring = Scoring::Softmax;
  const float* bias = nullptr;           // [expert]: shifts the top-k selection, not the weights
  const int32_t* table = nullptr;        // [token][top_k]: hash routing, in place of the selection
  const float* expert_scales = nullptr;  // [expert]: multiplies the normalized routing weight
  const float* logit_bias = nullptr;     // [expert]

  DRAFTLINE_SHARED float biased_logit(int expert, float product) const {
    return logit_bias ? product + logit_bias[expert] : product;
  }

  // A softmax keeps the order of the logits, so it is put off until share(). A logit that
  // is not finite scores NaN.
  DRAFTLINE_SHARED float score(float logit) const {
    if (!(fabsf(logit) < INFINITY)) return NAN;
    if (scoring == Scoring::Softmax) return logit;
    if (scoring == Scoring::Sigmoid) return 1 / (1 + expf(-logit));
    return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
  }

  // The experts with the top_k greatest keys are selected. Ties go to the lowest index. A NaN is
  // selected first, so that it reaches the row's output through the routing weights.
  DRAFTLINE_SHARED uint64_t key(int expert, float its_score) const {
    const float value = its_score + (bias ? bias[expert] : 0.0F);
    return uint64_t{value != value ? ~0U : sortable_bits(value)} << 32 | (kMaxExperts - expert);
  }

  DRAFTLINE_SHARED static int expert_of(uint64_t its_key) {
    return kMaxExperts - static_cast<int>(its_key & 0xffff);
  }

  // A selected expert's weight before normalization. `best` is the row's greatest selected score.
  DRAFTLINE_SHARED float share(float its_score, float best) const {
    return scoring == Scoring::Softmax ? expf(its_score - best) : its_score;
  }

  // `total` is the sum of the row's shares.
  DRAFTLINE_SHARED float routing_weight(int expert, float its_share, float total) const {
    if (bias && bias[expert] != bias[expert]) return NAN;
    return its_share / (total + 1e-20F) * (expert_scales ? expert_scales[expert] : 1.0F);
  }
};

struct Moe {
  Router router;
  Experts routed;
  Experts shared;  // none, or one that every row goes through
};

struct MoeInput {
  const float* x;             // for the router
  const Activations& normed;  // for the experts
  const int32_t* tokens;      // for a router with a table
  int rows;
};

class MoeOps {
 public:
  virtual ~MoeOps() = default;

  // A rounding error can change which expert is selected, so routers use fp32 on every device.
  // `matrix` is [outputs][inputs]. The result suits no other op.
  virtual std::unique_ptr<Weight> load_router(std::span<const float> matrix, int inputs) = 0;

  // out = moe(in)
  virtual void forward(const Moe& moe, const MoeInput& in, float* out) = 0;

  // x += moe(in), then out = norm(x). `x` may be in.x, and `out` may be in.normed.
  virtual void forward_residual(const Moe& moe, const MoeInput& in, float* x, const RmsNorm& norm,
                                Activations& out) = 0;
};

}  // namespace draftline
