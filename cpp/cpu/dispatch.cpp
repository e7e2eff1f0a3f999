// Chooses among the builds of the kernels.
#include <string>
#include <vector>

#include "core/error.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "platform/system.h"

namespace draftline::cpu {

// Each is defined by a file in isa/. They are data, so naming one runs none of its code.
extern const Kernels kAmxKernels, kAvx512Kernels, kAvx2Kernels, kNeonKernels, kPortableKernels;

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> runnable() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (enable_amx()) isas.push_back({"amx", &kAmxKernels});
    isas.push_back({"avx512", &kAvx512Kernels});
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", &kAvx2Kernels});
  }
#elif defined(__aarch64__)
  if (has_arm_dot_product()) isas.push_back({"neon", &kNeonKernels});
#endif
  isas.push_back({"portable", &kPortableKernels});
  return isas;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : runnable()) names.emplace_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  std::string names;
  for (const auto& [name, kernels] : runnable()) {
    if (isa == name) return *kernels;
    names += concat(names.empty() ? "" : ", ", name);
  }
  fail(Fault::Argument, "the instruction set '", isa, "' is not available; this processor runs ",
       names);
}

}  // namespace draftline::cpu
