// Finds out whether the machine has an NVIDIA GPU, without CUDA or a driver.
#pragma once

#include <filesystem>

namespace draftline {

// Looks for the driver's device node, WSL's driver, or a display controller on the PCI bus.
// `root` is the file system's root, which tests replace.
bool has_nvidia_gpu(const std::filesystem::path& root = "/");

}  // namespace draftline
