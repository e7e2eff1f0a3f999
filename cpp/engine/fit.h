// Refuses what cannot fit a device's memory, before any of it is allocated.
#pragma once

#include <string>

#include "model/draft_model.h"
#include "model/loader.h"

namespace draftline {

// After a dry run, which counted `footprint`. Caches grow on demand, so the models need only leave
// room for a short sequence. In both of these `drafter` may be null.
void check_models_fit(const Backend& backend, const std::string& path, const Footprint& footprint,
                      const Target& target, const DraftModel* drafter);

// For a context that was asked for by number, with the models loaded. `follower` is the shape of an
// ordinary model that drafts.
void check_context_fits(const Backend& backend, int context, const Target& target,
                        const DraftModel* drafter, const ModelShape* follower = nullptr);

}  // namespace draftline
