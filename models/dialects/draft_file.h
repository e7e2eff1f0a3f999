// Brings a drafter's file into the one form that the model code reads.
#pragma once

#include "model/draft_model.h"
#include "model/loader.h"

namespace draftline {

// Renames the keys and tensors of lucebox's dialect to llama.cpp's, and supplies what it leaves
// out.
bool is_lucebox(const Metadata& keys);
void translate_lucebox(Loader& loader, const Target* target);

// Replaces the keys that the options override.
void override_keys(Loader& loader, const DraftOptions& options);

}  // namespace draftline
