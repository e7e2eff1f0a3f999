// The MoE ops. ops/moe.h says what they compute.
#pragma once

#include <memory>

#include "cuda/runtime/stream.h"
#include "ops/moe.h"

namespace draftline::cuda {

size_t moe_workspace_bytes(const Moe& moe, int hidden_size, int rows);
std::unique_ptr<MoeOps> make_moe_ops(Stream& stream);

}  // namespace draftline::cuda
