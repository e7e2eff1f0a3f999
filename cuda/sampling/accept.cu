// Counts each sequence's leading drafts that equal the target's own samples.
#include "cuda/common/ptx.cuh"
#include "cuda/sampling/sampling.h"

namespace draftline::cuda {
namespace {

struct AcceptArguments {
  const SequenceSlice* slices;
  const int32_t* tokens;
  const int32_t* sampled;
  int32_t* accepted;
};

// A warp takes a sequence.
__global__ void accept_kernel(AcceptArguments a) {
  griddepcontrol_launch_dependents();
  const SequenceSlice slice = a.slices[blockIdx.x];
  griddepcontrol_wait();
  int first_miss = slice.rows - 1;
  for (int i = threadIdx.x; i < first_miss; i += kWarp) {
    const int32_t sampled = a.sampled[slice.first_row + i];
    if (sampled == kNoToken || sampled != a.tokens[slice.first_row + i + 1]) first_miss = i;
  }
  first_miss = __reduce_min_sync(kAllLanes, first_miss);
  if (threadIdx.x == 0) a.accepted[blockIdx.x] = first_miss;
}

}  // namespace

void accept(Stream& stream, const ForwardBatch& batch, const int32_t* tokens,
            const int32_t* sampled, int32_t* accepted) {
  stream.launch(accept_kernel, {dim3(batch.slice_count), kWarp},
                {batch.slices, tokens, sampled, accepted});
}

}  // namespace draftline::cuda
