// The runtime half of a back end: device memory, copies and CUDA graphs. ops/backend.h adds the
// ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/traits.h"

namespace draftline {

// Zero-filled device memory, aligned to at least 64 bytes. It must not outlive its device.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// The cache key of a CUDA graph. Equal keys promise the same op calls with the same arguments.
using GraphKey = std::vector<int>;

class Device {
 public:
  virtual ~Device() = default;

  virtual const BackendTraits& traits() const = 0;
  // "cpu (avx2, 2 threads)", "cuda (NVIDIA H100)"
  virtual std::string description() const = 0;
  virtual bool is_gpu() const { return false; }

  // How many more bytes could be allocated now.
  virtual size_t free_memory() const = 0;
  // The bytes of scratch memory that ops have allocated so far. They never give it back.
  virtual size_t workspace_bytes() const { return 0; }
  virtual Memory allocate(size_t bytes) = 0;

  // Host to device, after the ops called so far. The host bytes may be reused on return.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  // Device to device, after the ops called so far.
  virtual void copy(void* device, const void* from, size_t bytes) = 0;
  // Device to host. Waits for the ops called so far, but not for those that `meanwhile` calls,
  // which must leave these bytes alone. The result is valid until the next call on this device.
  virtual const void* fetch(const void* device, size_t bytes,
                            const std::function<void()>& meanwhile) = 0;
  const void* fetch(const void* device, size_t bytes) { return fetch(device, bytes, {}); }
  // Waits for the ops called so far.
  void synchronize() { fetch(nullptr, 0); }

  // Calls `ops`, or replays the CUDA graph that an earlier call captured under the same key.
  virtual void run(const GraphKey& key, const std::function<void()>& ops) = 0;
  // Whether run() captures graphs. If so, padding a batch costs less than a new key does.
  virtual bool captures_graphs() const { return false; }
  // Writes the device's clock to device memory once the ops called so far are done. This times
  // part of a graph without synchronizing.
  virtual void read_clock(int64_t* nanoseconds) = 0;
};

// A typed array in device memory.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device& device, size_t count) : memory_(device.allocate(count * sizeof(T))) {}
  Buffer(Device& device, std::span<const T> values) : Buffer(device, values.size()) {
    device.upload(data(), values.data(), values.size_bytes());
  }

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }

 private:
  Memory memory_;
};

}  // namespace draftline
