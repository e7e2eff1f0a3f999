#include "engine/device.h"

#include "core/error.h"
#include "cpu/backend.h"

#ifdef DRAFTLINE_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace draftline {

std::string cuda_unavailable_reason() {
#ifdef DRAFTLINE_WITH_CUDA
  return cuda::unavailable_reason();
#else
  return "draftline was built without it; reinstall with -C cmake.define.DRAFTLINE_CUDA=ON";
#endif
}

std::unique_ptr<Backend> open_backend(const DeviceOptions& options) {
  if (options.device != "auto" && options.device != "cpu" && options.device != "cuda") {
    fail(Fault::Argument, "device must be 'auto', 'cpu' or 'cuda', not '", options.device, "'");
  }
  if (options.device != "cpu") {
    const std::string reason = cuda_unavailable_reason();
#ifdef DRAFTLINE_WITH_CUDA
    if (reason.empty()) return cuda::make_backend(cuda::options_named(options.kernels));
#endif
    if (options.device == "cuda") fail(Fault::Device, "CUDA cannot be used: ", reason);
  }
  return cpu::make_backend({options.threads, options.kernels});
}

}  // namespace draftline
