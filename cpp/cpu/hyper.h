// The hyper-connection op on the CPU. ops/hyper.h says what it computes.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "ops/hyper.h"

namespace draftline::cpu {

std::unique_ptr<HyperOps> make_hyper_ops(const Kernels& kernels, ThreadPool& pool);

}  // namespace draftline::cpu
