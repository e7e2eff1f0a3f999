#include "engine/device.h"

#include "core/error.h"
#include "cpu/backend.h"

#ifdef DRAFTLINE_WITH_CUDA
#include "cuda/runtime/backend.h"
#endif

namespace draftline {

std::string cuda_unavailable_reason() {
#ifdef DRAFTLINE_WITH_CUDA
  return cuda::unavailable_reason();
#else
  return "draftline was built without it; reinstall with -C cmake.define.DRAFTLINE_CUDA=ON";
#endif
}

namespace {

bool chooses_cuda(const std::string& device) {
  if (device != "auto" && device != "cpu" && device != "cuda") {
    fail(Fault::Argument, "device must be 'auto', 'cpu' or 'cuda', not '", device, "'");
  }
  if (device == "cpu") return false;
  const std::string reason = cuda_unavailable_reason();
  if (device == "cuda" && !reason.empty()) fail(Fault::Device, "CUDA cannot be used: ", reason);
  return reason.empty();
}

}  // namespace

std::unique_ptr<Backend> open_backend(const DeviceOptions& options) {
  [[maybe_unused]] const bool on_gpu = chooses_cuda(options.device);
#ifdef DRAFTLINE_WITH_CUDA
  if (on_gpu) return cuda::make_backend(cuda::options_named(options.kernels));
#endif
  return cpu::make_backend({options.threads, options.kernels});
}

double read_bandwidth(const DeviceOptions& options) {
  [[maybe_unused]] const bool on_gpu = chooses_cuda(options.device);
#ifdef DRAFTLINE_WITH_CUDA
  if (on_gpu) return cuda::read_bandwidth();
#endif
  return cpu::read_bandwidth(options.threads);
}

}  // namespace draftline
