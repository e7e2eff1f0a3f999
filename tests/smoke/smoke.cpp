#include "smoke.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>

namespace draftline::smoke {
namespace {

// Both devices cache keys and values as halves, and CUDA also multiplies in halves.
constexpr double kCpuTolerance = 5e-3;
constexpr double kCudaTolerance = 2e-2;

struct TemporaryFile {
  explicit TemporaryFile(const char* name)
      : path(std::filesystem::temp_directory_path() / concat("draftline-", getpid(), "-", name)) {}
  ~TemporaryFile() { unlink(path.c_str()); }
  std::string path;
};

DeviceOptions parse(std::span<char*> words) {
  DeviceOptions options{.device = "cpu", .threads = 2};
  for (size_t i = 1; i < words.size(); i += 2) {
    const std::string flag = words[i];
    expect((flag == "--device" || flag == "--kernels") && i + 1 < words.size(), "usage: ", words[0],
           " [--device cpu|cuda] [--kernels NAME]");
    (flag == "--device" ? options.device : options.kernels) = words[i + 1];
  }
  return options;
}

}  // namespace

Models::Models(const DeviceOptions& device, Head head, const DraftOptions& options,
               Family target_family, Family draft_family)
    : target(random_target(target_family)), drafter(random_drafter(head, draft_family)) {
  const TemporaryFile target_file("target.gguf");
  const TemporaryFile drafter_file("drafter.gguf");
  write_target(target, target_file.path);
  write_drafter(drafter, target, drafter_file.path);
  engine =
      std::make_shared<Engine>(open_backend(device), target_file.path, drafter_file.path, options);
  passed("loaded on ", engine->device());
}

double Models::compare(std::span<const float> actual, std::span<const double> expected) const {
  expect(actual.size() == expected.size(), actual.size(), " logits, not ", expected.size());
  double squares = 0;
  for (const double logit : expected) squares += logit * logit;
  const double spread = std::sqrt(squares / static_cast<double>(expected.size()));
  const double tolerance = engine->device().starts_with("cuda") ? kCudaTolerance : kCpuTolerance;
  double largest = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]) / spread;
    expect(error <= tolerance, "in row ", i / kVocabulary, ", the logit of token ", i % kVocabulary,
           " is ", actual[i], ", not ", expected[i]);
    largest = std::max(largest, error);
  }
  return largest;
}

}  // namespace draftline::smoke

int main(int count, char** words) {
  try {
    draftline::smoke::check(draftline::smoke::parse({words, static_cast<size_t>(count)}));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "FAILED: " << error.what() << '\n';
    return 1;
  }
}
