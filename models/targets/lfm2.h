// LFM2, dense and MoE: attention in a few layers, and a gated short convolution in the rest.
#pragma once

#include "model/loader.h"
#include "model/target.h"

namespace draftline {

std::unique_ptr<Target> load_lfm2(Loader& loader, const std::string& prefix);

}  // namespace draftline
