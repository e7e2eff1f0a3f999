#pragma once

#include <memory>

#include "cuda/runtime/stream.h"
#include "ops/experts.h"

namespace draftline::cuda {

std::unique_ptr<ExpertOps> make_expert_ops(Stream& stream);

}  // namespace draftline::cuda
