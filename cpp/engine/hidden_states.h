#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace draftline {

// Runs the target over each text, and writes its residual stream after each of `depths` layers to
// `out`: [depths][the texts' tokens, end to end][hidden_size], in the device's memory. These are
// the auxiliary hidden states that a block drafter is trained on. It returns once they are written.
void write_hidden_states(Engine& engine, std::span<const std::vector<int32_t>> texts,
                         const std::vector<int>& depths, std::span<float> out);

}  // namespace draftline
