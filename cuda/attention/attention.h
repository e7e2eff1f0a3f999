// RoPE, the KV cache's store and paged attention. ops/backend.h says what the ops compute.
#pragma once

#include "cuda/common/layout.h"
#include "cuda/runtime/stream.h"

namespace draftline::cuda {

// rope.cu: everything in Backend::project_qkv that follows the matmul.
void rope_and_cache(Stream& stream, const SplitKSums& qkv, const QkvProjection& projection,
                    const Attention& attention, const ForwardBatch& batch, Queries q);

// attention.cu
size_t attention_workspace_bytes(const Attention& attention, int rows);
void attend(Stream& stream, Queries q, const Attention& attention, float scale,
            const ForwardBatch& batch, Activations& out);

}  // namespace draftline::cuda
