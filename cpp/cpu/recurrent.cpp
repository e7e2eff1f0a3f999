#include "cpu/recurrent.h"

namespace draftline::cpu {

std::unique_ptr<RecurrentOps> make_recurrent_ops(const Kernels&, ThreadPool&) {
  return std::make_unique<RecurrentOps>();
}

}  // namespace draftline::cpu
