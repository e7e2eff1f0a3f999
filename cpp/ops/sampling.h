// Keyed sampling: the token at a position is the argmax of logit / T + Gumbel(seed, position, id)
// over the tokens that pass the filters. No generator state exists, so the order in which
// positions are drawn, and how often, cannot matter.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/half.h"

namespace draftline {

// Applied in this order, after a row's logit bias: penalties, its mask, temperature, top-k, top-p
// (over what top-k kept), min-p.
struct Sampling {
  float temperature = 0;  // 0 takes the best token
  int32_t top_k = 0;      // 0 is off
  float top_p = 1;        // keeps the shortest best-first prefix with at least this probability
  float min_p = 0;        // keeps tokens at least this likely relative to the best
  float repetition_penalty = 1;
  uint64_t seed = 0;
  float presence_penalty = 0;   // subtracted from the logit of each token in the reply
  float frequency_penalty = 0;  // subtracted once for each occurrence in the reply

  DRAFTLINE_SHARED bool penalizes() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// What Backend::sample gives for a row whose logits are not numbers.
inline constexpr int32_t kNoToken = -1;

inline constexpr int kMaxTopLogprobs = 20;

struct Logprob {
  int32_t token;
  float logprob;
};

// The sampled token's log-probability, then those of the likeliest tokens, best first. Unused
// entries have kNoToken.
struct Logprobs {
  Logprob entries[1 + kMaxTopLogprobs];
};

// A token that penalties apply to, and how many times it is in the reply.
struct TokenCount {
  int32_t token;
  int32_t in_reply;
};

// What is added to one token's logit. Minus infinity bans the token.
struct TokenBias {
  int32_t token;
  float bias;
};

// The size of a token mask, in which token t is bit t % 32 of word t / 32.
constexpr size_t mask_words(int vocabulary) { return (static_cast<size_t>(vocabulary) + 31) / 32; }

// The sampling parameters of one row of logits. The pointers are to device memory.
struct SamplingRow {
  Sampling sampling;
  int32_t position;  // of the token being drawn
  int32_t slot;      // where in the output it goes
  // The penalties apply once to each distinct token in these two lists, whose counts add up.
  const TokenCount* history;
  const int32_t* recent;
  int32_t history_length;
  int32_t recent_length;
  const uint32_t* allowed;  // one bit per token, or null for all
  int32_t reply_start;      // the recent tokens from this one on are in the reply
  int32_t logprob_count;    // how many entries of Logprobs are wanted
  const TokenBias* bias;    // of distinct tokens; those past the row's end are ignored
  int32_t bias_length;
  // If set, and the temperature is not 0, sample() leaves the distribution that it drew from: the
  // tempered logits of the tokens that the filters kept, and NaN for the rest.
  bool keep_filtered;

  DRAFTLINE_SHARED int penalized_count() const { return history_length + recent_length; }
  DRAFTLINE_SHARED TokenCount penalized(int index) const {
    const int own = index - history_length;
    return own < 0 ? history[index] : TokenCount{recent[own], own >= reply_start ? 1 : 0};
  }
};

// For a token that has been seen, `in_reply` times of them in the reply.
DRAFTLINE_SHARED float penalize(float logit, const Sampling& sampling, int in_reply) {
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  if (in_reply == 0) return logit;
  return logit -
         fmaf(sampling.frequency_penalty, static_cast<float>(in_reply), sampling.presence_penalty);
}

// An integer that sorts as `value` does, which must not be NaN. The two zeros are equal.
DRAFTLINE_SHARED uint32_t sortable_bits(float value) {
  const uint32_t bits = bits_of(value + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

// Orders (score, token) pairs as integers: a higher score wins, then a lower token id. A NaN
// ranks below minus infinity.
DRAFTLINE_SHARED uint64_t rank_of(float score, int32_t token) {
  return uint64_t{score != score ? 0 : sortable_bits(score)} << 32 | ~static_cast<uint32_t>(token);
}

DRAFTLINE_SHARED int32_t token_of(uint64_t rank) {
  return static_cast<int32_t>(~static_cast<uint32_t>(rank));
}

DRAFTLINE_SHARED float score_of(uint64_t rank) {
  const auto ordered = static_cast<uint32_t>(rank >> 32);
  return float_of(ordered >> 31 ? ordered & 0x7fffffffU : ~ordered);
}

// SplitMix64's output function, which makes a counter into a generator.
DRAFTLINE_SHARED uint64_t mix_counter(uint64_t key, uint64_t counter) {
  uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

DRAFTLINE_SHARED uint64_t noise_key(uint64_t seed, int32_t position) {
  return mix_counter(mix_counter(seed, 0), position);
}

DRAFTLINE_SHARED uint32_t noise_bits(uint64_t key, int32_t token) {
  return static_cast<uint32_t>(mix_counter(key, token) >> 32);
}

// Gumbel noise, which falls from 22.9 as `bits` grows. Large values decide draws, so the uniform
// variate is taken as a distance from 1, where floats are dense.
DRAFTLINE_SHARED float gumbel(uint32_t bits) {
  const float distance = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-distance));
}

// Subtracting the row's best logit first keeps tiny temperatures from overflowing.
DRAFTLINE_SHARED float tempered(float logit, float best, float temperature) {
  return logit == best ? 0 : (logit - best) / temperature;
}

}  // namespace draftline
