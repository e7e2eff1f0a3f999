// The hyper-connection op. ops/hyper.h says what it computes.
#pragma once

#include <memory>

#include "cuda/runtime/stream.h"
#include "ops/hyper.h"

namespace draftline::cuda {

std::unique_ptr<HyperOps> make_hyper_ops(Stream& stream);

}  // namespace draftline::cuda
