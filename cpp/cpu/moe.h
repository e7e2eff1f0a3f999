// The MoE ops on the CPU. ops/moe.h says what they compute.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"
#include "ops/moe.h"

namespace draftline::cpu {

std::unique_ptr<MoeOps> make_moe_ops(const Kernels& kernels, ThreadPool& pool, WeightArena& arena);

}  // namespace draftline::cpu
