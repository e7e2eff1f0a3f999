#include "platform/system.h"

#include <sys/mman.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace draftline {

std::byte* map_pages(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start);
}

void unmap_pages(std::byte* start, size_t bytes) { munmap(start, bytes); }

void prefer_huge_pages([[maybe_unused]] std::byte* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

int process_id() { return getpid(); }

bool enable_amx() {
#if defined(__x86_64__) && defined(__linux__)
  // Linux saves the tiles' state only for a process that asks.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kTileAndInt8 = 3U << 24;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_arm_dot_product() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)  // as on every Mac with an ARM processor
  return true;
#else
  return false;
#endif
}

}  // namespace draftline
