// The Gated DeltaNet ops. ops/recurrent.h says what they compute.
#pragma once

#include <memory>

#include "cuda/runtime/stream.h"
#include "ops/recurrent.h"

namespace draftline::cuda {

std::unique_ptr<RecurrentOps> make_recurrent_ops(Stream& stream);

}  // namespace draftline::cuda
