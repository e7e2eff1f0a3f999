// The CUDA stream that all of a back end's work goes through, with its memory pool, its workspace
// and its CUDA graphs.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "cuda/runtime/backend.h"

namespace draftline::cuda {

// Throws a Device error that says what was being done.
void check(cudaError_t status, const char* doing);

// Makes the first GPU current, and restores the one that other code in the process had chosen.
class DeviceGuard {
 public:
  DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_ = 0;
};

struct LaunchShape {
  dim3 grid;
  int threads;
  size_t shared_bytes = 0;
  // Under PDL, blocks take whichever slots come free first: often two on one SM and none on the
  // next. This sets a limit by padding each block's shared memory; 0 sets none.
  int max_blocks_per_sm = 0;
  unsigned cluster = 1;         // the blocks along z that form a cluster; over 1 only if hopper()
  cudaStream_t side = nullptr;  // if set, the kernel goes to this stream, without PDL
};

class Stream {
 public:
  explicit Stream(const Options& options);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  const cudaDeviceProp& device() const { return device_; }
  // Whether kernels may use what sm_90 added: TMA and PDL.
  bool hopper() const { return hopper_; }
  bool has_wgmma() const { return wgmma_; }
  // Whether a block of the last kernel has over half of an SM's registers.
  bool previous_uses_most_registers() const { return previous_uses_most_registers_; }
  // The most shared memory that a block may have.
  int shared_limit() const;

  size_t free_memory();
  Memory allocate(size_t bytes);
  static size_t free_pinnable_memory();
  // Zeroed host memory that kernels can read, at the address that `mapped` gets.
  Memory allocate_pinned(size_t bytes, const std::byte*& mapped);
  // Scratch memory, valid until the same slot is asked for again. Growing a slot moves it, which
  // discards the CUDA graphs.
  enum class Workspace { Result, Repacked, EvenWeights, OddWeights };
  std::byte* workspace(size_t bytes, Workspace slot = Workspace::Result);
  size_t workspace_bytes() const;

  // These three are as in ops/device.h.
  void upload(void* device, const void* host, size_t bytes);
  void copy(void* device, const void* from, size_t bytes);
  const void* fetch(const void* device, size_t bytes, const std::function<void()>& meanwhile = {});

  // Copies `runs` runs of `bytes`, which lie end to end on the GPU, to pinned memory.
  void scatter_to_host(std::byte* host, size_t host_stride, const std::byte* device, size_t bytes,
                       int runs);

  // For ordering the work of a side stream against this one's.
  void record(cudaEvent_t event);
  void wait(cudaEvent_t event);
  // Changes wherever an event that was recorded earlier no longer orders all that matters: around
  // CUDA graphs, and when a workspace moves.
  int64_t epoch() const { return epoch_; }

  // Every kernel takes one struct of arguments.
  template <typename Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, Arguments arguments) {
    launch(reinterpret_cast<const void*>(kernel), shape, &arguments);
  }

  // A key's first run is eager and sizes the workspace. The second is captured as a CUDA graph,
  // which that run and all later ones replay.
  void run(const GraphKey& key, const std::function<void()>& ops);

 private:
  struct Slot {
    Memory memory;
    size_t bytes = 0;
  };

  void synchronize();
  int configure(const void* kernel);
  void launch(const void* kernel, const LaunchShape& shape, void* arguments);
  cudaGraphExec_t capture(const std::function<void()>& ops);
  void discard_graphs();

  cudaDeviceProp device_{};
  bool use_graphs_;
  bool ampere_only_;
  size_t memory_limit_;
  size_t allocated_ = 0;
  int64_t epoch_ = 0;
  bool follows_wait_ = false;  // whether the next kernel has a side stream's results to wait for
  bool hopper_ = false;
  bool wgmma_ = false;
  bool previous_uses_most_registers_ = false;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t fetched_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::array<Slot, 4> workspace_;
  void* pinned_ = nullptr;  // where fetches land
  size_t pinned_bytes_ = 0;
  std::deque<std::vector<std::byte>> uploads_;  // the sources of copies that may still be running
  std::map<const void*, int> registers_;        // per thread, of each kernel that is configured
  std::map<GraphKey, cudaGraphExec_t> graphs_;  // null until captured
};

}  // namespace draftline::cuda
