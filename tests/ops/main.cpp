// Tests a back end through the op interface alone.
#include <exception>
#include <iostream>
#include <string>

#include "cpu/backend.h"
#include "harness.h"

#ifdef DRAFTLINE_WITH_CUDA
#include "cuda/runtime/backend.h"
#endif

namespace draftline::test {
namespace {

constexpr const char* kUsage =
    "usage: draftline_op_tests [--device cpu|cuda] [--isa NAME] [--brief] [--shard I N] [FILTER]\n"
    "Runs the cases whose names contain FILTER, by default on every instruction set of the CPU.\n"
    "On CUDA, NAME is sm80 or eager. --brief repeats less and names each case, for slow\n"
    "sanitizers. --shard runs every Nth case from the Ith, which counts from 0.";

struct Arguments {
  std::string device = "cpu";
  std::string isa;
  std::string filter;
  bool brief = false;
  int shard = 0, shards = 1;
};

Arguments parse(int count, char** words) {
  Arguments arguments;
  for (int i = 1; i < count; ++i) {
    const std::string word = words[i];
    if (word == "--device" || word == "--isa") {
      expect(++i < count, kUsage);
      (word == "--isa" ? arguments.isa : arguments.device) = words[i];
    } else if (word == "--shard") {
      expect(i + 2 < count, kUsage);
      arguments.shard = std::stoi(words[++i]);
      arguments.shards = std::stoi(words[++i]);
      expect(0 <= arguments.shard && arguments.shard < arguments.shards, kUsage);
    } else if (word == "--brief") {
      arguments.brief = true;
    } else {
      expect(!word.starts_with('-') && arguments.filter.empty(), kUsage);
      arguments.filter = word;
    }
  }
  expect(arguments.device == "cpu" || arguments.device == "cuda", kUsage);
  return arguments;
}

std::vector<TestDevice> open_devices(const Arguments& arguments) {
  std::vector<TestDevice> devices;
  if (arguments.device == "cuda") {
#ifdef DRAFTLINE_WITH_CUDA
    devices.push_back({.cuda = true, .brief = arguments.brief});
    devices.back().backends.push_back(cuda::make_backend(cuda::options_named(arguments.isa)));
#endif
    expect(!devices.empty(), "this build has no CUDA back end");
    return devices;
  }
  for (const auto& isa :
       arguments.isa.empty() ? cpu::available_isas() : std::vector{arguments.isa}) {
    TestDevice& device = devices.emplace_back(TestDevice{.brief = arguments.brief});
    for (const int threads : {1, 2, 5})
      device.backends.push_back(cpu::make_backend({threads, isa}));
  }
  return devices;
}

Cases cases_for(const TestDevice& device) {
  Cases cases;
  add_row_cases(cases);
  add_matmul_cases(cases, device.cuda);
  add_qkv_cases(cases);
  add_attention_cases(cases, device.cuda);
  add_moe_cases(cases);
  add_recurrent_cases(cases);
  add_short_convolution_cases(cases);
  add_hyper_cases(cases);
  add_latent_cases(cases);
  add_sampling_cases(cases);
  add_draft_step_cases(cases);
  add_draft_selector_cases(cases);
  add_convolution_cases(cases);
  if (device.backend().offloading()) add_offload_cases(cases);
  if (!device.cuda) add_cpu_cases(cases);
  return cases;
}

int run(const Arguments& arguments) {
  int passed = 0;
  int failed = 0;
  for (const TestDevice& device : open_devices(arguments)) {
    std::cout << device.backend().description() << '\n' << std::flush;
    int index = 0;
    for (const Case& test : cases_for(device)) {
      if (test.name.find(arguments.filter) == std::string::npos) continue;
      if (index++ % arguments.shards != arguments.shard) continue;
      if (arguments.brief) std::cout << test.name << '\n' << std::flush;
      try {
        test.run(device);
        ++passed;
      } catch (const std::exception& error) {
        std::cout << "FAILED " << test.name << ": " << error.what() << '\n' << std::flush;
        ++failed;
      }
    }
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}

}  // namespace
}  // namespace draftline::test

int main(int count, char** words) {
  try {
    return draftline::test::run(draftline::test::parse(count, words));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
