// Draft sequences, built by hand.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "data.h"
#include "ops/drafting.h"

namespace draftline::test {

using Ids = std::vector<int32_t>;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Sequences of the given lengths, each with a seed of its own. Slots run backwards.
struct TestSequences {
  TestSequences(Backend& backend, const Ids& lengths, float temperature = 0) {
    for (const int32_t length : lengths) {
      spans.push_back({drafts, length});
      drafts += length;
    }
    for (size_t c = 0; c < spans.size(); ++c) {
      for (int j = 0; j < spans[c].drafts; ++j) {
        const auto slot = static_cast<int32_t>(drafts - 1 - sampling_rows.size());
        sampling_rows.push_back({{.temperature = temperature, .seed = 40 + c}, 100 + j, slot});
      }
    }
    device_spans = to_device(backend, spans);
    device_sampling_rows = to_device(backend, sampling_rows);
    tokens = to_device(backend, Ids(drafts, -1));
    sequences = {static_cast<int>(spans.size()), std::ranges::max(lengths), device_spans.data()};
  }

  DraftSlots slots() const { return {device_sampling_rows.data(), tokens.data()}; }

  // In the order of the drafts.
  Ids sampled(Backend& backend) const {
    const Ids slotted = to_host(backend, tokens, drafts);
    return {slotted.rbegin(), slotted.rend()};
  }

  // The score that a draw maximizes, as sampling.h defines it.
  double keyed(int draft, float logit, int32_t token) const {
    const SamplingRow& params = sampling_rows[draft];
    if (params.sampling.temperature == 0) return logit;
    const uint64_t key = noise_key(params.sampling.seed, params.position);
    return double{logit} / params.sampling.temperature + gumbel(noise_bits(key, token));
  }

  int drafts = 0;
  std::vector<DraftSequence> spans;
  std::vector<SamplingRow> sampling_rows;
  Buffer<DraftSequence> device_spans;
  Buffer<SamplingRow> device_sampling_rows;
  Buffer<int32_t> tokens;
  DraftSequences sequences{};
};

// Indices from best to worst: equal scores stay in order, and NaNs come last.
template <typename Score>
Ids best_first(int count, const Score& score) {
  Ids order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) {
    return std::isnan(score(b)) ? !std::isnan(score(a)) : score(a) > score(b);
  });
  return order;
}

// Row r is of kind r % 6: distinct values; few distinct values; those with NaNs and infinities
// among them; nearly all NaN; all NaN; all minus infinity.
inline Floats awkward_rows(Random& random, int rows, int width) {
  Floats values = random.normals(static_cast<size_t>(rows) * width, 2);
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t kind = i / width % 6;
    float& value = values[i];
    if (kind == 1 || kind == 2) value = std::round(value / 2);
    if (kind == 2 && random.below(3) == 0) value = random.below(2) == 0 ? kNan : -kInfinity;
    if (kind == 3 && random.below(std::max(width / 4, 2)) != 0) value = kNan;
    if (kind >= 4) value = kind == 4 ? kNan : -kInfinity;
  }
  return values;
}

}  // namespace draftline::test
