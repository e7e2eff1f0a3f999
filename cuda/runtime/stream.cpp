// The stream's calls to the CUDA runtime: memory, copies, kernel launches with PDL, and the capture
// and replay of CUDA graphs.
#include "cuda/runtime/stream.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "cuda/runtime/probe.h"
#include "platform/limits.h"
#include "platform/system.h"

namespace draftline::cuda {
namespace {

constexpr size_t kMaxGraphs = 512;
constexpr size_t kConsumerShared = size_t{99} << 10;  // a block's most on sm_86, sm_89 and sm_120
constexpr size_t kMaxRetainedBytes = size_t{1} << 20, kMaxRetainedUploads = 256;
constexpr bool kGraphsHavePdl = CUDART_VERSION >= 12030;

}  // namespace

DeviceGuard::DeviceGuard() {
  if (cudaGetDevice(&previous_) == cudaSuccess && previous_ != 0) cudaSetDevice(0);
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != 0) cudaSetDevice(previous_);
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // a recoverable error must not be blamed on the next call
  fail(Fault::Device, "CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

Stream::Stream(const Options& options)
    : use_graphs_(options.graphs),
      ampere_only_(options.ampere_only),
      memory_limit_(options.memory_limit) {
  const DeviceGuard guard;
  check(cudaGetDeviceProperties(&device_, 0), "opening the GPU");
  int architecture = 0;
  check(find_compiled_architecture(architecture), "opening the GPU");
  hopper_ = kGraphsHavePdl && !ampere_only_ && architecture >= 90;
  wgmma_ = hopper_ && compiled_with_wgmma();

  // A pool packs tensors tightly, where cudaMalloc would round each up to 2 MB.
  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location = {cudaMemLocationTypeDevice, 0};
  check(cudaMemPoolCreate(&pool_, &pool), "creating a memory pool");
  const cudaError_t created = cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
  if (created != cudaSuccess) cudaMemPoolDestroy(pool_);
  check(created, "creating a stream");
}

// Errors are ignored: at exit the driver may be gone already.
Stream::~Stream() {
  const DeviceGuard guard;
  discard_graphs();
  workspace_ = {};
  cudaStreamSynchronize(stream_);
  if (fetched_) cudaEventDestroy(fetched_);
  cudaFreeHost(pinned_);
  cudaMemPoolDestroy(pool_);
  cudaStreamDestroy(stream_);
}

int Stream::shared_limit() const {
  return static_cast<int>(ampere_only_ ? kConsumerShared : device_.sharedMemPerBlockOptin);
}

Memory Stream::allocate(size_t bytes) {
  const DeviceGuard guard;
  if (bytes > memory_limit_ - allocated_) {
    fail(Fault::Device, "out of GPU memory: ", bytes,
         " more bytes are needed, and gpu_memory leaves ", memory_limit_ - allocated_, " of ",
         memory_limit_);
  }
  void* start = nullptr;
  const cudaError_t status =
      cudaMallocFromPoolAsync(&start, std::max<size_t>(bytes, 1), pool_, stream_);
  if (status == cudaErrorMemoryAllocation) {
    size_t free = 0, total = 0;
    cudaGetLastError();
    cudaMemGetInfo(&free, &total);
    fail(Fault::Device, "out of GPU memory: ", bytes, " more bytes are needed, and ", free, " of ",
         total, " are free");
  }
  check(status, "allocating memory");
  allocated_ += bytes;
  Memory memory(static_cast<std::byte*>(start), [this, bytes](std::byte* at) {
    cudaFreeAsync(at, stream_);
    allocated_ -= bytes;
  });
  check(cudaMemsetAsync(start, 0, bytes, stream_), "clearing memory");
  return memory;
}

size_t Stream::free_pinnable_memory() {
  // Pinned memory cannot be swapped out, so this much is left to everything else.
  constexpr size_t kReserve = size_t{1} << 30;
  return std::max(host::free_memory(), kReserve) - kReserve;
}

Memory Stream::allocate_pinned(size_t bytes, const std::byte*& mapped) {
  const DeviceGuard guard;
  // Huge pages are quicker to pin than cudaHostAlloc's. The free memory is read each time, since
  // replicas load at once, and the system would kill one rather than refuse it.
  std::byte* start = bytes <= free_pinnable_memory() ? map_pages(bytes) : nullptr;
  if (!start) fail(Fault::Device, "out of host memory: ", bytes, " more bytes are needed");
  prefer_huge_pages(start, bytes);
  const cudaError_t status = cudaHostRegister(start, bytes, cudaHostRegisterMapped);
  if (status != cudaSuccess) unmap_pages(start, bytes);
  check(status, "pinning host memory for offloaded weights");
  Memory memory(start, [this, bytes](std::byte* at) {
    cudaStreamSynchronize(stream_);
    cudaHostUnregister(at);
    unmap_pages(at, bytes);
  });
  void* address = nullptr;
  check(cudaHostGetDevicePointer(&address, start, 0), "mapping host memory");
  mapped = static_cast<const std::byte*>(address);
  return memory;
}

void Stream::synchronize() {
  check(cudaStreamSynchronize(stream_), "running a pass");
  uploads_.clear();
}

size_t Stream::free_memory() {
  const DeviceGuard guard;
  synchronize();  // which makes the pool give back what was freed
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  if (device_.integrated) free = host::free_unified_memory(free, total, host::free_memory());
  return std::min(free, memory_limit_ - allocated_);
}

std::byte* Stream::workspace(size_t bytes, Workspace slot) {
  Slot& own = workspace_[static_cast<size_t>(slot)];
  if (bytes > own.bytes) {
    discard_graphs();
    ++epoch_;
    own = {};
    own = {allocate(bytes), bytes};
  }
  return own.memory.get();
}

size_t Stream::workspace_bytes() const {
  size_t bytes = 0;
  for (const Slot& slot : workspace_) bytes += slot.bytes;
  return bytes;
}

// CUDA does not promise to have read pageable memory when cudaMemcpyAsync returns. So a small
// source is copied and kept until the next wait, and a large one is waited for.
void Stream::upload(void* device, const void* host, size_t bytes) {
  const bool retained = bytes <= kMaxRetainedBytes && uploads_.size() < kMaxRetainedUploads;
  if (retained) {
    const auto* source = static_cast<const std::byte*>(host);
    host = uploads_.emplace_back(source, source + bytes).data();
  }
  check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream_),
        "copying to the GPU");
  if (!retained) synchronize();
}

void Stream::copy(void* device, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(device, from, bytes, cudaMemcpyDeviceToDevice, stream_),
        "copying within the GPU");
}

void Stream::scatter_to_host(std::byte* host, size_t host_stride, const std::byte* device,
                             size_t bytes, int runs) {
  check(cudaMemcpy2DAsync(host, host_stride, device, bytes, bytes, runs, cudaMemcpyDeviceToHost,
                          stream_),
        "copying from the GPU");
}

void Stream::record(cudaEvent_t event) {
  check(cudaEventRecord(event, stream_), "recording an event");
}

void Stream::wait(cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream_, event), "waiting for an event");
  follows_wait_ = true;
}

const void* Stream::fetch(const void* device, size_t bytes,
                          const std::function<void()>& meanwhile) {
  const DeviceGuard guard;
  if (bytes > pinned_bytes_) {
    cudaFreeHost(pinned_);
    pinned_ = nullptr;
    pinned_bytes_ = 0;
    const size_t rounded = round_up(bytes, size_t{1} << 20);
    check(cudaMallocHost(&pinned_, rounded), "pinning host memory");
    pinned_bytes_ = rounded;
  }
  if (bytes > 0) {
    check(cudaMemcpyAsync(pinned_, device, bytes, cudaMemcpyDeviceToHost, stream_),
          "copying from the GPU");
  }
  if (!meanwhile) {
    synchronize();
    return pinned_;
  }
  if (!fetched_)
    check(cudaEventCreateWithFlags(&fetched_, cudaEventDisableTiming), "creating an event");
  record(fetched_);
  const auto earlier_uploads = std::exchange(uploads_, {});
  meanwhile();
  check(cudaEventSynchronize(fetched_), "running a pass");
  return pinned_;
}

// Returns the registers that each of the kernel's threads has.
int Stream::configure(const void* kernel) {
  if (const auto found = registers_.find(kernel); found != registers_.end()) return found->second;
  const char* doing = "configuring a kernel";
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), doing);
  // Kernels with different L1 carveouts cannot share an SM.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        doing);
  const auto most = static_cast<int>(device_.sharedMemPerBlockOptin - attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), doing);
  // Recorded last: the calls above load the kernel, and can fail for lack of memory.
  return registers_[kernel] = attributes.numRegs;
}

void Stream::launch(const void* kernel, const LaunchShape& shape, void* arguments) {
  const DeviceGuard guard;
  const int registers = configure(kernel);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  // Under PDL a matmul reads its weights before it waits, so those must not be in flight.
  if (hopper_ && !shape.side && !std::exchange(follows_wait_, false)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {1, 1, shape.cluster};
  }
  const size_t min_shared = shape.max_blocks_per_sm > 0 && hopper_
                                ? device_.sharedMemPerMultiprocessor / (shape.max_blocks_per_sm + 1)
                                : 0;
  const cudaLaunchConfig_t config{shape.grid,
                                  dim3(shape.threads),
                                  std::max(shape.shared_bytes, min_shared),
                                  shape.side ? shape.side : stream_,
                                  attributes.data(),
                                  count};
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
  if (shape.side) return;
  // Warps are divided between four schedulers, each with a quarter of the registers.
  const int held = round_up(shape.threads, 4 * 32) * registers;
  previous_uses_most_registers_ = 2 * held > device_.regsPerMultiprocessor;
}

void Stream::run(const GraphKey& key, const std::function<void()>& ops) {
  const DeviceGuard guard;
  const auto found = graphs_.find(key);
  if (found == graphs_.end()) {
    ops();
    if (graphs_.size() == kMaxGraphs) {
      // Prompts of many lengths run once each, and must not evict the graphs that are in use.
      const size_t uncaptured = std::erase_if(graphs_, [](auto& each) { return !each.second; });
      if (uncaptured < kMaxGraphs / 4) discard_graphs();
    }
    if (use_graphs_) graphs_.try_emplace(key);
    return;
  }
  ++epoch_;
  if (!found->second) found->second = capture(ops);
  check(cudaGraphLaunch(found->second, stream_), "launching a graph");
}

cudaGraphExec_t Stream::capture(const std::function<void()>& ops) {
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  cudaGraph_t graph = nullptr;
  try {
    ops();
    ++epoch_;
  } catch (...) {
    ++epoch_;
    if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream_, &graph), "capturing a graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph);
  cudaGraphDestroy(graph);
  check(status, "instantiating a graph");
  return executable;
}

void Stream::discard_graphs() {
  for (const auto& [key, graph] : graphs_) {
    if (graph) cudaGraphExecDestroy(graph);
  }
  graphs_.clear();
}

}  // namespace draftline::cuda
