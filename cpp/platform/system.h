// Memory pages, the process's identity and the processor's features, from Linux or macOS.
#pragma once

#include <cstddef>

namespace draftline {

// Zeroed pages that take no memory until they are written. Null if there are none to be had.
std::byte* map_pages(size_t bytes);
void unmap_pages(std::byte* start, size_t bytes);
// Only advice, which some systems ignore.
void prefer_huge_pages(std::byte* start, size_t bytes);

// Changes in a forked child.
int process_id();

// Whether this is an x86 processor with AMX's 8-bit tiles, and the process may now use them.
bool enable_amx();

// Whether this is an ARM processor with the 8-bit dot product.
bool has_arm_dot_product();

}  // namespace draftline
