#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"
#include "ops/experts.h"

namespace draftline::cpu {

std::unique_ptr<ExpertOps> make_expert_ops(const Kernels& kernels, ThreadPool& pool,
                                           WeightArena& arena);

}  // namespace draftline::cpu
