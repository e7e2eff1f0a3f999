#pragma once

#include <memory>

#include "cuda/runtime/stream.h"
#include "ops/moe.h"

namespace draftline::cuda {

std::unique_ptr<MoeOps> make_moe_ops(Stream& stream);

}  // namespace draftline::cuda
