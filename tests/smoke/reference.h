// The tiny models' forward passes in double precision, with no cache and none of the runtime.
#pragma once

#include <cstdint>
#include <vector>

#include "tiny_model.h"

namespace draftline::smoke {

// [tokens][kVocabulary]
std::vector<double> target_logits(const Weights& target, const std::vector<int32_t>& tokens);

// [kBlockSize - 1][kVocabulary], for the block that follows `tokens` and begins with `anchor`.
std::vector<double> draft_logits(const Weights& target, const Weights& drafter,
                                 const std::vector<int32_t>& tokens, int32_t anchor);

}  // namespace draftline::smoke
