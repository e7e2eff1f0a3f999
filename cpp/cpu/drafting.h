#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "ops/drafting.h"

namespace draftline::cpu {

// The draft heads' ops. They call `backend` for their matmuls.
std::unique_ptr<DraftOps> make_draft_ops(Backend& backend, const Kernels& kernels,
                                         ThreadPool& pool);

}  // namespace draftline::cpu
