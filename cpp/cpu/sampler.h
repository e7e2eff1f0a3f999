#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "ops/sampling.h"

namespace draftline::cpu {

// More than gumbel(bits), without a logarithm. The noise is below -log(bits / 2^32), which the
// leading zeros bound; 0.7 is over log(2).
inline float gumbel_bound(uint32_t bits) {
  return 0.7F * static_cast<float>(std::countl_zero(bits) + 1);
}

// Samples tokens as ops/sampling.h defines. It holds only working space, so each thread has its
// own.
class Sampler {
 public:
  explicit Sampler(const Kernels& kernels) : kernels_(&kernels) {}

  // As Backend::sample and Backend::logprobs, for one row.
  int32_t sample(std::span<float> logits, const SamplingRow& params);
  void logprobs(std::span<const float> logits, int32_t sampled, std::span<Logprob> out);

 private:
  void penalize_repeats(std::span<float> logits, const SamplingRow& params);
  // Draws with min-p, but without top-k or top-p.
  int32_t draw_from_all(std::span<const float> logits, const SamplingRow& params, int32_t greedy);
  bool surely_in_top_p(std::span<const float> logits, const Sampling& sampling, float best,
                       int32_t token);
  void keep_top_k(std::span<const float> logits, size_t k);
  void keep_top_p(std::span<const float> logits, const Sampling& sampling, float best, bool listed);

  const Kernels* kernels_;
  std::vector<uint64_t> kept_;  // ranks, in no order
  std::vector<float> floats_;
  std::vector<int32_t> counts_;  // by token
};

}  // namespace draftline::cpu
