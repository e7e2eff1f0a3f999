// Double buffering on a second stream: while the kernels of one step run, the weights of the next
// are copied.
//
// Nobody has to know the next step in advance. The host is ahead of the GPU, and a CUDA graph is
// captured whole, so a copy that is enqueued just before its step starts as soon as the step before
// the last has ended.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "cuda/runtime/stream.h"

namespace draftline::cuda {

class Prefetcher {
 public:
  explicit Prefetcher(Stream& stream);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  // Begins a step. `copy` enqueues its copies on the side stream, and the kernels launched from now
  // on wait for them. They may overwrite anything but what the previous step reads. Steps alternate
  // between `buffer` 0 and 1.
  void begin_step(const std::function<void(cudaStream_t side, int buffer)>& copy);
  // Makes the next copy wait for all the kernels before it.
  void drain() { epoch_ = -1; }

 private:
  void destroy();

  Stream& stream_;
  cudaStream_t side_ = nullptr;
  std::array<cudaEvent_t, 2> begun_{};  // by buffer: on the main stream, at the start of its step
  cudaEvent_t copied_ = nullptr;
  int buffer_ = 0;
  int64_t epoch_ = -1;  // of the stream, at the previous step
};

}  // namespace draftline::cuda
