// A small test harness. A case is a function that throws to fail.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/error.h"
#include "ops/backend.h"

namespace draftline::test {

// The device under test.
struct TestDevice {
  bool cuda = false;   // multiplies in fp16, where the CPU multiplies floats or bytes
  bool brief = false;  // repeats each op only a few times, for slow sanitizers
  std::vector<std::unique_ptr<Backend>> backends;  // alike but for their thread counts

  Backend& backend() const { return *backends.front(); }
  // The relative error of rounding an operand.
  double epsilon() const { return cuda ? 0x1p-11 : 0x1p-21; }
};

struct Case {
  std::string name;
  std::function<void(const TestDevice&)> run;
};
using Cases = std::vector<Case>;

void add_matmul_cases(Cases& cases, bool cuda);
void add_row_cases(Cases& cases);
void add_qkv_cases(Cases& cases);
void add_attention_cases(Cases& cases, bool cuda);
void add_sampling_cases(Cases& cases);
void add_draft_step_cases(Cases& cases);
void add_draft_selector_cases(Cases& cases);
void add_convolution_cases(Cases& cases);
void add_moe_cases(Cases& cases);
void add_offload_cases(Cases& cases);
void add_recurrent_cases(Cases& cases);
void add_short_convolution_cases(Cases& cases);
void add_hyper_cases(Cases& cases);
void add_latent_cases(Cases& cases);
void add_cpu_cases(Cases& cases);

template <typename... Parts>
void expect(bool condition, const Parts&... parts) {
  if (!condition) throw std::runtime_error(concat(parts...));
}

}  // namespace draftline::test
