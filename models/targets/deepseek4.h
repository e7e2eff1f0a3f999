// DeepSeek-V4: four residual streams, latent attention and a mixture of experts in every layer.
#pragma once

#include <memory>

#include "models/layers/layer_stack.h"

namespace draftline {

std::unique_ptr<Target> load_deepseek4(Loader& loader, const std::string& prefix);

// The stages of its DSpark drafter are the same layers, with no compression and no hashing.
std::unique_ptr<LayerStack> load_deepseek4_stages(Loader& loader);

}  // namespace draftline
