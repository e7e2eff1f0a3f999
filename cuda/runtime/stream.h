#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <functional>
#include <map>

#include "cuda/runtime/backend.h"

namespace draftline::cuda {

// Throws a Device error that says what was being done.
void check(cudaError_t status, const char* doing);

// Other code in the process may have chosen another GPU for this thread, and gets it back.
class OnFirstDevice {
 public:
  OnFirstDevice();
  OnFirstDevice(const OnFirstDevice&) = delete;
  OnFirstDevice& operator=(const OnFirstDevice&) = delete;
  ~OnFirstDevice();

 private:
  int previous_ = 0;
};

// The compute capability, times ten, that the GPU's kernels were compiled for; 0 if there are none.
int compiled_architecture();
// Whether that was sm_90a.
bool compiled_with_warpgroups();

struct LaunchShape {
  dim3 grid;
  int threads;
  size_t shared_bytes = 0;
  // Blocks that start early take whichever places come free first, often two on one multiprocessor
  // and none on the next. This keeps them to one each, by claiming over half its shared memory.
  bool spread = false;
};

// What a kernel's blocks take of a multiprocessor, and so whether the next can start beside them.
struct Tenant {
  bool claims_shared = false;
  bool claims_registers = false;  // more than half
};

// The one queue that a back end's work goes through, with its memory and its recorded graphs.
class Stream {
 public:
  explicit Stream(const Options& options);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  const cudaDeviceProp& device() const { return device_; }
  // Whether kernels may use what sm_90 added: the copy engine, and starting early (see ptx.cuh).
  bool hopper() const { return hopper_; }
  bool has_warpgroups() const { return warpgroups_; }
  const Tenant& latest() const { return latest_; }
  // The most shared memory that a block may have.
  int shared_limit() const;

  size_t free_memory() const;
  Memory allocate(size_t bytes);
  // Good until the next call for that shelf. Growing it moves it, which discards the recorded
  // graphs.
  enum class Shelf { Result, Operand };
  std::byte* scratch(size_t bytes, Shelf shelf = Shelf::Result);

  void upload(void* device, const void* host, size_t bytes);
  void copy(void* device, const void* from, size_t bytes);
  const void* fetch(const void* device, size_t bytes, const std::function<void()>& meanwhile = {});

  // Every kernel takes one struct of arguments.
  template <typename Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, Arguments arguments) {
    launch(reinterpret_cast<const void*>(kernel), shape, &arguments);
  }

  // A key's first run is eager and sizes the scratch, the second is recorded, the rest replay.
  void run(const GraphKey& key, const std::function<void()>& ops);

 private:
  struct Scratch {
    Memory memory;
    size_t bytes = 0;
  };

  int configure(const void* kernel);
  void launch(const void* kernel, const LaunchShape& shape, void* arguments);
  cudaGraphExec_t record(const std::function<void()>& ops);
  void discard_graphs();

  cudaDeviceProp device_{};
  bool use_graphs_;
  bool ampere_only_;
  bool hopper_;
  bool warpgroups_ = false;
  Tenant latest_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t fetched_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::array<Scratch, 2> scratch_;  // by shelf
  void* pinned_ = nullptr;
  size_t pinned_bytes_ = 0;
  std::map<const void*, int> registers_;        // of each kernel that is configured
  std::map<GraphKey, cudaGraphExec_t> graphs_;  // null until recorded
};

}  // namespace draftline::cuda
