// The only decode loop. Plain decoding is a draft of length zero, and a solo reply is a batch of
// one. It knows proposers only through their interface.
#pragma once

#include <span>

#include "engine/generation.h"

namespace draftline {

// Prefills one chunk of the prompts that need it, then runs one speculative step for the
// generations that are ready. There are 1 to kMaxLogitRows, all running, and their sessions have
// one engine and the same options. If the policy is padded(), so are the passes, and CUDA graphs
// are then reused as requests come and go. The chunk has up to `prefill_rows` rows, which go to
// the prompts in their order.
void run_step(std::span<Generation* const> generations, DraftPolicy& policy, int prefill_rows);

// Runs steps for one generation alone: at least one, and more until `seconds` are up or it ends.
void run_alone(Generation& generation, double seconds);

}  // namespace draftline
