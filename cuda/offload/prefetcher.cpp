#include "cuda/offload/prefetcher.h"

#include <utility>

namespace draftline::cuda {

Prefetcher::Prefetcher(Stream& stream) : stream_(stream) {
  const DeviceGuard guard;
  cudaError_t status = cudaStreamCreateWithFlags(&side_, cudaStreamNonBlocking);
  for (cudaEvent_t* event : {&begun_[0], &begun_[1], &copied_}) {
    if (status == cudaSuccess) status = cudaEventCreateWithFlags(event, cudaEventDisableTiming);
  }
  if (status != cudaSuccess) destroy();
  check(status, "creating a stream");
}

Prefetcher::~Prefetcher() { destroy(); }

void Prefetcher::destroy() {
  for (cudaEvent_t event : {begun_[0], begun_[1], copied_}) {
    if (event) cudaEventDestroy(event);
  }
  if (side_) cudaStreamDestroy(side_);
}

void Prefetcher::begin_step(const std::function<void(cudaStream_t, int)>& copy) {
  const DeviceGuard guard;
  const char* doing = "streaming weights";
  const int previous = std::exchange(buffer_, 1 - buffer_);
  const bool overlaps = std::exchange(epoch_, stream_.epoch()) == stream_.epoch();
  stream_.record(begun_[buffer_]);
  check(cudaStreamWaitEvent(side_, begun_[overlaps ? previous : buffer_]), doing);
  copy(side_, buffer_);
  check(cudaEventRecord(copied_, side_), doing);
  stream_.wait(copied_);
}

}  // namespace draftline::cuda
