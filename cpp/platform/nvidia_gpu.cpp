#include "platform/nvidia_gpu.h"

#include <algorithm>
#include <fstream>
#include <string>

namespace draftline {

bool has_nvidia_gpu(const std::filesystem::path& root) {
  std::error_code absent;
  if (exists(root / "dev/nvidiactl", absent)) return true;
  if (exists(root / "usr/lib/wsl/lib/libcuda.so.1", absent)) return true;
  const auto is_nvidia_display = [](const std::filesystem::path& device) {
    std::string vendor, device_class;
    std::ifstream(device / "vendor") >> vendor;
    std::ifstream(device / "class") >> device_class;
    return vendor == "0x10de" && device_class.starts_with("0x03");
  };
  const std::filesystem::directory_iterator devices(root / "sys/bus/pci/devices", absent);
  return std::any_of(begin(devices), end(devices), is_nvidia_display);
}

}  // namespace draftline
