#include "cpu/experts.h"

namespace draftline::cpu {

std::unique_ptr<ExpertOps> make_expert_ops(const Kernels&, ThreadPool&, WeightArena&) {
  return std::make_unique<ExpertOps>();
}

}  // namespace draftline::cpu
