// Weights in host memory. ops/offload.h says what the ops do.
#pragma once

#include <memory>
#include <span>

#include "cuda/common/layout.h"
#include "cuda/runtime/stream.h"
#include "ops/offload.h"

namespace draftline::cuda {

std::unique_ptr<OffloadOps> make_offload_ops(Stream& stream);

// A matrix of the next matmul, and that kernel's view of it.
struct MatmulOperand {
  const Weight* weight;
  WeightView* view;
};

// Copies those that are offloaded to a buffer on the GPU, and points their views there. The buffer
// lasts until the next matmul but one that has such weights.
void stream_weights(Stream& stream, std::span<const MatmulOperand> operands);

}  // namespace draftline::cuda
