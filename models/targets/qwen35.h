// Qwen3-Next, Qwen3.5 and their successors: gated attention in a few layers, and Gated DeltaNet in
// the rest.
#pragma once

#include "models/layers/attention.h"
#include "models/layers/pre_norm_layer.h"

namespace draftline {

inline constexpr FeedForwardConfig kQwen35FeedForward{.norm = "post_attention_norm",
                                                      .moe = {.shared = MoeConfig::Shared::Gated}};

AttentionConfig load_qwen35_attention(const BlockLoader& block);

std::unique_ptr<Target> load_qwen35(Loader& loader, const std::string& prefix);

}  // namespace draftline
