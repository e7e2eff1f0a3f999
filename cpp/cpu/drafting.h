#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "ops/drafting.h"

namespace draftline::cpu {

// The heads' ops, whose matrix products are `backend`'s.
std::unique_ptr<DraftOps> make_draft_ops(Backend& backend, const Kernels& kernels,
                                         ThreadPool& pool);

}  // namespace draftline::cpu
