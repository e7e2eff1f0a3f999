// How draft heads address their drafts. A head samples one draft after another: a draft sequence is
// one request's drafts, and a draft step is the nth draft of every sequence at once. Arrays have a
// row "per draft" or "per sequence".
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/sampling.h"

namespace draftline {

// At least one draft, in adjacent rows.
struct DraftSequence {
  int32_t first_draft;
  int32_t drafts;
};

// As in a ForwardBatch, the counts fix launch shapes and only the host writes the arrays.
struct DraftSequences {
  int count;
  int longest;
  const DraftSequence* spans;
  const int32_t* anchors;  // per sequence: the token before its first draft
};

// Ops leave the rows of a sequence that has ended as they are.
struct DraftStep {
  DraftSequences sequences;
  int index;

  // Negative if the sequence has ended.
  DRAFTLINE_SHARED int draft(int sequence) const {
    const DraftSequence span = sequences.spans[sequence];
    return index < span.drafts ? span.first_draft + index : -1;
  }
};

// Where drafts go, and the noise that they are drawn with.
struct DraftSlots {
  const SamplingRow* sampling_rows;  // per draft; only temperature, seed, position and slot count
  int32_t* tokens;
};

// The token with the greatest of these scores is the keyed sample of ops/sampling.h. Scaling that
// definition by the temperature keeps the order, and saves the pass that finds the best logit.
DRAFTLINE_SHARED float noisy_score(float logit, float temperature, uint64_t key, int32_t token) {
  return temperature > 0 ? fmaf(temperature, gumbel(noise_bits(key, token)), logit) : logit;
}

}  // namespace draftline
