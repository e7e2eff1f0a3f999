// Small kernels that read the GPU's clock, its memory bandwidth and the architecture of this build.
#include <algorithm>

#include "core/stopwatch.h"
#include "cuda/common/wgmma.cuh"
#include "cuda/runtime/probe.h"

namespace draftline::cuda {
namespace {

struct ReadArguments {
  uint4* data;
  size_t count;
};

__global__ void read_kernel(ReadArguments a) {
  griddepcontrol_wait();
  uint32_t seen = 0;
#pragma unroll 4
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += gridDim.x * blockDim.x) {
    const uint4 words = a.data[i];
    seen |= words.x | words.y | words.z | words.w;
  }
  if (seen != 0) a.data->x = seen;  // the data is all zeros, but the compiler cannot know
}

__global__ void clock_kernel(int64_t* nanoseconds) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  *nanoseconds = globaltimer();
}

__device__ bool has_wgmma = kHasWgmma;

}  // namespace

cudaError_t find_compiled_architecture(int& architecture) {
  cudaFuncAttributes attributes{};
  const DeviceGuard guard;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, read_kernel);
  cudaGetLastError();  // a failure here must not be blamed on a later call
  architecture = attributes.ptxVersion;
  return status;
}

bool compiled_with_wgmma() {
  bool found = false;
  check(cudaMemcpyFromSymbol(&found, has_wgmma, sizeof found), "opening the GPU");
  return found;
}

void read_clock(Stream& stream, int64_t* nanoseconds) {
  stream.launch(clock_kernel, {dim3(1), 1}, nanoseconds);
}

double read_bandwidth() {
  Stream stream({});
  constexpr size_t kBytes = size_t{1} << 30;
  constexpr int kPasses = 8;
  const Memory memory = stream.allocate(kBytes);
  double best = 0;
  for (int trial = 0; trial < 5; ++trial) {
    stream.fetch(nullptr, 0);
    const Stopwatch watch;
    for (int pass = 0; pass < kPasses; ++pass) {
      stream.launch(read_kernel, {dim3(16 * stream.device().multiProcessorCount), 512},
                    {reinterpret_cast<uint4*>(memory.get()), kBytes / sizeof(uint4)});
    }
    stream.fetch(nullptr, 0);
    best = std::max(best, kPasses * kBytes / watch.seconds());
  }
  return best;
}

}  // namespace draftline::cuda
