// Refuses what cannot fit a device's memory, before any of it is allocated.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "models/loader.h"

namespace draftline {

// The bytes that one sequence's state takes at a length. It never falls as the length grows.
using StateBytes = std::function<size_t(int length)>;

// Caches grow on demand, so a model need only leave room for a short sequence. `models` is what the
// dry runs counted; the logits are added here.
void check_model_fits(const Backend& backend, const std::string& path, const Footprint& models,
                      int vocabulary, int context, const StateBytes& state);

// For a context that was asked for by number, with the models loaded.
void check_context_fits(const Backend& backend, int context, const StateBytes& state);

}  // namespace draftline
