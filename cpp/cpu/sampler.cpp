#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

namespace draftline::cpu {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr float kMasked = std::numeric_limits<float>::quiet_NaN();

// Calls visit(index) for the values that are at least `bar`, which it may raise on the way.
template <typename Visit>
void for_each_at_least(const Kernels& kernels, std::span<const float> values, const float& bar,
                       const Visit& visit) {
  const int count = static_cast<int>(values.size());
  for (int i = 0; (i = kernels.find_at_least(values.data(), i, count, bar)) < count; ++i) visit(i);
}

void apply_mask(std::span<float> logits, const uint32_t* allowed) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const std::span<float> word =
        logits.subspan(first, std::min<size_t>(logits.size() - first, 32));
    uint32_t dropped = ~allowed[first / 32] & ~0U >> (32 - word.size());
    if (dropped == ~0U) {
      std::ranges::fill(word, kMasked);
      continue;
    }
    for (; dropped != 0; dropped &= dropped - 1) word[std::countr_zero(dropped)] = kMasked;
  }
}

// The running argmax of tempered logit plus noise.
class GumbelMax {
 public:
  GumbelMax(const SamplingRow& params, float best)
      : key_(noise_key(params.sampling.seed, params.position)),
        best_(best),
        temperature_(params.sampling.temperature),
        floor_(params.sampling.min_p > 0 ? std::log(std::min(params.sampling.min_p, 1.0F))
                                         : kLowest) {}

  void add(float logit, int32_t token) {
    const float score = tempered(logit, best_, temperature_);
    if (!(score >= floor_)) return;
    const uint32_t bits = noise_bits(key_, token);
    if (score + gumbel_bound(bits) < lead_) return;
    leader_ = std::max(leader_, rank_of(score + gumbel(bits), token));
    lead_ = score_of(leader_);
  }

  // The tempered logit, or kMasked if min-p drops it.
  float filtered(float logit) const {
    const float score = tempered(logit, best_, temperature_);
    return score >= floor_ ? score : kMasked;
  }

  uint64_t key() const { return key_; }
  const float& lead() const { return lead_; }
  int32_t winner() const { return token_of(leader_); }

 private:
  uint64_t key_;
  float best_;
  float temperature_;
  float floor_;
  uint64_t leader_ = rank_of(kLowest, 0);
  float lead_ = kLowest;
};

}  // namespace

int32_t Sampler::sample(std::span<float> logits, const SamplingRow& params) {
  const Sampling& sampling = params.sampling;
  const int vocabulary = static_cast<int>(logits.size());
  if (!kernels_->below_infinity(logits.data(), vocabulary)) return kNoToken;
  for (const auto& [token, bias] : std::span(params.bias, params.bias_length)) {
    if (token < vocabulary) logits[token] += bias;
  }
  if (sampling.penalizes()) penalize_repeats(logits, params);
  if (params.allowed) apply_mask(logits, params.allowed);
  const int32_t greedy = kernels_->argmax(logits.data(), vocabulary);
  const float best = logits[greedy];
  if (!(best > kLowest)) return kNoToken;
  if (sampling.temperature <= 0) return greedy;

  const bool top_k = sampling.top_k > 0 && sampling.top_k < vocabulary;
  const bool top_p = sampling.top_p < 1;
  GumbelMax gumbel_max(params, best);
  if (!top_k && !top_p) {
    const int32_t winner = draw_from_all(logits, params, greedy);
    if (params.keep_filtered) {
      for (float& logit : logits) logit = gumbel_max.filtered(logit);
    }
    return winner;
  }
  if (!top_k && !params.keep_filtered) {
    // The winner among all tokens also wins in any subset that has it, so top-p seldom has to sort.
    const int32_t winner = draw_from_all(logits, params, greedy);
    if (winner == greedy || surely_in_top_p(logits, sampling, best, winner)) return winner;
  }

  if (top_k) keep_top_k(logits, sampling.top_k);
  if (top_p) keep_top_p(logits, sampling, best, top_k);
  gumbel_max.add(best, greedy);
  for (const uint64_t rank : kept_) gumbel_max.add(score_of(rank), token_of(rank));
  if (params.keep_filtered) {
    std::ranges::fill(logits, kMasked);
    for (const uint64_t rank : kept_) logits[token_of(rank)] = gumbel_max.filtered(score_of(rank));
  }
  return gumbel_max.winner();
}

// Nearly every token loses even by a cheap bound on its noise.
int32_t Sampler::draw_from_all(std::span<const float> logits, const SamplingRow& params,
                               int32_t greedy) {
  const float best = logits[greedy];
  GumbelMax gumbel_max(params, best);
  gumbel_max.add(best, greedy);
  floats_.resize(logits.size());
  kernels_->bound_scores(logits.data(), static_cast<int>(logits.size()), best,
                         params.sampling.temperature, gumbel_max.key(), floats_.data());
  for_each_at_least(*kernels_, floats_, gumbel_max.lead(),
                    [&](int32_t token) { gumbel_max.add(logits[token], token); });
  return gumbel_max.winner();
}

// Whether the likelier tokens fall short of top-p by more than rounding could make up.
bool Sampler::surely_in_top_p(std::span<const float> logits, const Sampling& sampling, float best,
                              int32_t token) {
  constexpr float kMargin = 1 - 1e-4F;
  const double total = kernels_->softmax_weights(logits.data(), static_cast<int>(logits.size()),
                                                 best, sampling.temperature, floats_.data());
  double likelier = -floats_[token];
  for_each_at_least(*kernels_, floats_, floats_[token] * kMargin,
                    [&](int32_t other) { likelier += floats_[other]; });
  return likelier < sampling.top_p * total * kMargin;
}

void Sampler::logprobs(std::span<const float> logits, int32_t sampled, std::span<Logprob> out) {
  std::ranges::fill(out, Logprob{kNoToken, 0});
  if (sampled == kNoToken) return;
  const int vocabulary = static_cast<int>(logits.size());
  const float best = logits[kernels_->argmax(logits.data(), vocabulary)];
  floats_.resize(vocabulary);
  const auto log_total = static_cast<float>(
      std::log(kernels_->softmax_weights(logits.data(), vocabulary, best, 1, floats_.data())));
  const auto entry = [&](int32_t token) {
    return Logprob{token, tempered(logits[token], best, 1) - log_total};
  };
  out[0] = entry(sampled);
  if (out.size() == 1) return;
  keep_top_k(logits, out.size() - 1);
  std::ranges::sort(kept_, std::greater());
  for (size_t i = 0; i < kept_.size(); ++i) out[1 + i] = entry(token_of(kept_[i]));
}

void Sampler::penalize_repeats(std::span<float> logits, const SamplingRow& params) {
  constexpr int32_t kDone = -1;
  const auto for_each_seen = [&](const auto& visit) {
    for (int i = 0; i < params.penalized_count(); ++i) {
      if (const TokenCount seen = params.penalized(i);
          static_cast<size_t>(seen.token) < logits.size())
        visit(seen);
    }
  };
  counts_.resize(logits.size());
  for_each_seen([&](TokenCount seen) { counts_[seen.token] = 0; });
  for_each_seen([&](TokenCount seen) { counts_[seen.token] += seen.in_reply; });
  for_each_seen([&](TokenCount seen) {
    const int32_t count = std::exchange(counts_[seen.token], kDone);
    if (count != kDone) logits[seen.token] = penalize(logits[seen.token], params.sampling, count);
  });
}

// Collects up to 2k tokens at a time; each cut back to k raises the bar for the rest.
void Sampler::keep_top_k(std::span<const float> logits, size_t k) {
  const auto cut = [&] {
    std::ranges::nth_element(kept_, kept_.begin() + (k - 1), std::greater());
    kept_.resize(k);
    return score_of(kept_.back());
  };
  kept_.clear();
  float bar = kLowest;
  for_each_at_least(*kernels_, logits, bar, [&](int32_t token) {
    kept_.push_back(rank_of(logits[token], token));
    if (kept_.size() == 2 * k) bar = cut();
  });
  if (kept_.size() > k) cut();
}

// Narrows `kept_` if it is `listed` already, and otherwise the whole vocabulary.
void Sampler::keep_top_p(std::span<const float> logits, const Sampling& sampling, float best,
                         bool listed) {
  const int vocabulary = static_cast<int>(logits.size());
  floats_.resize(vocabulary);
  double total = kernels_->softmax_weights(logits.data(), vocabulary, best, sampling.temperature,
                                           floats_.data());
  const auto mass = [&](auto begin, auto end) {
    double sum = 0;
    for (auto rank = begin; rank != end; ++rank) sum += floats_[token_of(*rank)];
    return sum;
  };
  if (listed) {
    total = mass(kept_.begin(), kept_.end());
  } else {
    // Tokens below this weight have a total probability under 1 - top_p, so top-p keeps none.
    const auto negligible = static_cast<float>((1.0 - sampling.top_p) * total / vocabulary / 2);
    kept_.clear();
    for_each_at_least(*kernels_, floats_, negligible,
                      [&](int32_t token) { kept_.push_back(rank_of(logits[token], token)); });
  }

  // Bisects for the prefix's last token, which is always in [low, high).
  double wanted = sampling.top_p * total;
  auto low = kept_.begin();
  auto high = kept_.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, std::greater());
    if (const double better = mass(low, middle); better >= wanted) {
      high = middle;
    } else {
      wanted -= better;
      low = middle;
    }
  }
  kept_.erase(high, kept_.end());
}

}  // namespace draftline::cpu
