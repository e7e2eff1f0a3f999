#include "cuda/experts.h"

namespace draftline::cuda {

std::unique_ptr<ExpertOps> make_expert_ops(Stream&) { return std::make_unique<ExpertOps>(); }

}  // namespace draftline::cuda
