// Loads whichever architecture a file's general.architecture names. This is the only header of
// models/ that code outside it includes.
#pragma once

#include <memory>

#include "model/draft_model.h"
#include "model/loader.h"
#include "model/mtp_head.h"
#include "model/target.h"

namespace draftline {

bool is_drafter(const Metadata& keys);
std::unique_ptr<Target> load_target(Loader& loader);
// A draft model with no target can be checked but not run.
std::unique_ptr<DraftModel> load_drafter(Loader& loader, const Target* target,
                                         const DraftOptions& options = {});

enum class MtpPlace { None, Embedded, Sidecar };  // beside the target's layers, or without them
MtpPlace mtp_place(const TensorReader& file);
std::unique_ptr<MtpHead> load_mtp_head(Loader& loader, const Target* target,
                                       const DraftOptions& options = {});

}  // namespace draftline
