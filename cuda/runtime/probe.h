// Questions that only a kernel can answer about the GPU and this build.
#pragma once

#include "cuda/runtime/stream.h"

namespace draftline::cuda {

// Loads a kernel. On success, `architecture` gets the compute capability, times ten, that the
// GPU's kernels were compiled for.
cudaError_t find_compiled_architecture(int& architecture);
// Whether they were compiled for sm_90a.
bool compiled_with_wgmma();

void read_clock(Stream& stream, int64_t* nanoseconds);

}  // namespace draftline::cuda
