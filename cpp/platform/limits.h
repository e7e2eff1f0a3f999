// What the operating system lets this process have.
#pragma once

#include <algorithm>
#include <cstddef>

namespace draftline::host {

// One for each physical core that affinity and container limits allow.
int default_threads();

// The bytes that the system and this process's control groups would still give it.
size_t free_memory();

// The bytes that a GPU which shares the host's memory can have, given its driver's figures and
// free_memory(). The driver counts the page cache as used, although the system gives it up at need.
inline size_t free_unified_memory(size_t driver_free, size_t driver_total, size_t host_free) {
  return std::max(driver_free, std::min(driver_total, host_free));
}

}  // namespace draftline::host
