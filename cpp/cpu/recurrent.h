// The ops of recurrent layers on the CPU. ops/recurrent.h says what they compute.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "ops/recurrent.h"

namespace draftline::cpu {

std::unique_ptr<RecurrentOps> make_recurrent_ops(const Kernels& kernels, ThreadPool& pool);

}  // namespace draftline::cpu
