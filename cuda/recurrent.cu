#include "cuda/recurrent.h"

namespace draftline::cuda {

std::unique_ptr<RecurrentOps> make_recurrent_ops(Stream&) {
  return std::make_unique<RecurrentOps>();
}

}  // namespace draftline::cuda
