// DeepSeek-V4's latent attention ops on the CPU. ops/latent.h says what they compute.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "ops/latent.h"

namespace draftline::cpu {

std::unique_ptr<LatentOps> make_latent_ops(Backend& backend, const Kernels& kernels,
                                           ThreadPool& pool);

}  // namespace draftline::cpu
