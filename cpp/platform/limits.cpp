// How many threads this process can keep busy, and how much more memory it can have.
#include "platform/limits.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#elif defined(__APPLE__)
#include <mach/mach.h>
#include <sys/sysctl.h>
#endif

#include "core/error.h"

namespace draftline::host {
namespace {

namespace fs = std::filesystem;

// Hyperthreads of one core count once, because they share its vector units.
int allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string siblings = std::to_string(cpu);
      std::ifstream(concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >>
          siblings;
      cores.insert(siblings);
    }
    return static_cast<int>(cores.size());
  }
#elif defined(__APPLE__)
  // Only the performance cores, since a forward pass waits for its slowest thread.
  for (const char* name : {"hw.perflevel0.physicalcpu", "hw.physicalcpu"}) {
    int cores = 0;
    size_t size = sizeof cores;
    if (sysctlbyname(name, &cores, &size, nullptr, 0) == 0) return cores;
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// One control group's quota in cores, under version 2 or version 1.
int quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::ceil(quota / period)) : INT_MAX;
}

// From the root down to this process's own. A container may see its own group as the root, in which
// case the longer paths do not exist.
std::vector<fs::path> control_groups(const std::string& controller) {
  std::vector<fs::path> chain;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool unified = controllers.empty();
    const bool named =
        concat(',', controllers, ',').find(concat(',', controller, ',')) != std::string::npos;
    if (!unified && !named) continue;
    chain.emplace_back(unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller);
    for (const fs::path& name : fs::path(path).relative_path()) {
      chain.push_back(chain.back() / name);
    }
  }
  return chain;
}

// A file whose lines begin with a name and a number.
std::map<std::string, size_t> read_counts(const fs::path& path) {
  std::map<std::string, size_t> counts;
  std::ifstream file(path);
  std::string name, rest;
  for (size_t count = 0; file >> name >> count; std::getline(file, rest)) counts[name] = count;
  return counts;
}

size_t system_memory() {
  auto kilobytes = read_counts("/proc/meminfo");
  if (kilobytes.contains("MemAvailable:")) {
    return (kilobytes["MemAvailable:"] + kilobytes["SwapFree:"]) << 10;
  }
  auto pages = static_cast<size_t>(sysconf(_SC_PHYS_PAGES));
#ifdef __APPLE__
  // macOS compresses or swaps out all other pages at need.
  static const mach_port_t host = mach_host_self();
  vm_statistics64_data_t used{};
  mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
  if (host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&used), &words) ==
      KERN_SUCCESS) {
    pages -= std::min(pages, size_t{used.wire_count} + used.compressor_page_count);
  }
#endif
  return pages * sysconf(_SC_PAGESIZE);
}

// What one control group has left, under version 2 or version 1. It gives up cached files at need.
size_t memory_of(const fs::path& group) {
  size_t limit = 0;
  size_t used = 0;
  std::string stem;
  if (std::ifstream(group / "memory.max") >> limit) {
    std::ifstream(group / "memory.current") >> used;
  } else if (std::ifstream(group / "memory.limit_in_bytes") >> limit) {
    std::ifstream(group / "memory.usage_in_bytes") >> used;
    stem = "total_";
  } else {
    return SIZE_MAX;
  }
  auto bytes = read_counts(group / "memory.stat");
  used -= std::min(used, bytes[stem + "active_file"] + bytes[stem + "inactive_file"]);
  return limit - std::min(limit, used);
}

}  // namespace

int default_threads() {
  int cores = allowed_cores();
  for (const fs::path& group : control_groups("cpu")) cores = std::min(cores, quota_of(group));
  return std::max(1, cores);
}

size_t free_memory() {
  size_t bytes = system_memory();
  for (const fs::path& group : control_groups("memory")) bytes = std::min(bytes, memory_of(group));
  return bytes;
}

}  // namespace draftline::host
