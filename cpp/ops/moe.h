// Mixtures of experts. A router chooses a few gated MLPs for each row, and their results are added
// from the best choice down, then the shared expert's. Rows that chose an expert go through it
// together, but no row's arithmetic depends on that company.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <span>

#include "core/half.h"
#include "ops/backend.h"

namespace draftline {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerToken = 16;  // of experts, by one row

// A matrix for each expert, inside a tall one. Both counts are multiples of 32.
struct ExpertMatrix {
  const Weight* weight = nullptr;
  int stride = 0;
  int first = 0;

  int first_output(int expert) const { return first + expert * stride; }
};

// Each computes down(gating(gate(in), up(in))).
struct Experts {
  int count = 0;
  int width = 0;  // between gate and down
  ExpertMatrix gate, up, down;
  GluActivation gating;
};

// How a logit becomes a score. The weights of a row's choices are in proportion to their scores.
enum class Scoring { Softmax, SqrtSoftplus };

// The logits are weight(norm(x)).
struct Router {
  // From load_router, with an output for each expert. If there is one more, its logistic is the
  // shared expert's weight, which otherwise is 1.
  const Weight* weight = nullptr;
  RmsNorm norm;
  int top_k = 0;
  Scoring scoring = Scoring::Softmax;
  const float* bias = nullptr;     // [expert]: added to its merit, and not to its score
  const int32_t* table = nullptr;  // [token][choices]: if set, it chooses instead
  const float* expert_scales =
      nullptr;  // [expert]: multiplies its weight, after they have summed to 1

  // A softmax keeps the order of the logits, so it can wait until the choice is made.
  DRAFTLINE_SHARED float score(float logit) const {
    if (scoring == Scoring::Softmax) return logit;
    return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
  }

  // The greatest keys are chosen. No two are equal: ties go to the lowest index, and NaN is last.
  DRAFTLINE_SHARED uint64_t key(int expert, float its_score) const {
    const float value = its_score + (bias ? bias[expert] : 0.0F);  // -0 + 0 is 0
    const uint32_t bits = bits_of(value);
    const uint32_t order = value != value ? 0 : bits >> 31 ? ~bits : bits | 1U << 31;
    return uint64_t{order} << 32 | (kMaxExperts - expert);
  }

  // The weight of a row's choice `which`, given the merits of all its choices.
  DRAFTLINE_SHARED float routing_weight(const float* router_scores, int which, int expert) const {
    float best = router_scores[0];
    for (int i = 1; i < top_k; ++i) best = fmaxf(best, router_scores[i]);
    float sum = 1e-20F, own = 0;
    for (int i = 0; i < top_k; ++i) {
      const float term =
          scoring == Scoring::Softmax ? expf(router_scores[i] - best) : router_scores[i];
      sum += term;
      if (i == which) own = term;
    }
    return own / sum * (expert_scales ? expert_scales[expert] : 1.0F);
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

  // A rounding error can change a choice, so a router works in single precision on every device.
  // `matrix` is [outputs][inputs]. The result suits no other op.
  virtual std::unique_ptr<Weight> load_router(std::span<const float> matrix, int inputs) = 0;

  // out = mixture(in)
  virtual void forward(const Moe& moe, const MoeInput& in, float* out) = 0;

  // x += mixture(in), then out = norm(x). Both may be the mixture's own inputs.
  virtual void forward_residual(const Moe& moe, const MoeInput& in, float* x, const RmsNorm& norm,
                                Activations& out) = 0;
};

}  // namespace draftline
