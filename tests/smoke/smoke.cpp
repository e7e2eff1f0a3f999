#include "smoke.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <numeric>

namespace draftline::smoke {
namespace {

// Both devices cache keys and values as fp16, and CUDA's matmul inputs are fp16 too.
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

std::unique_ptr<GgufFile> target_file(const Weights& target) {
  const TemporaryFile file("target.gguf");
  write_target(target, file.path);
  return std::make_unique<GgufFile>(file.path);
}

std::unique_ptr<GgufFile> drafter_file(const Weights& drafter, const Weights& target) {
  const TemporaryFile file("drafter.gguf");
  write_drafter(drafter, target, file.path);
  return std::make_unique<GgufFile>(file.path);
}

std::unique_ptr<GgufFile> mtp_file(Family family) {
  const TemporaryFile file("mtp.gguf");
  write_mtp(family, file.path);
  return std::make_unique<GgufFile>(file.path);
}

TokenMap swapped_tokens() {
  std::vector<int32_t> ids(kVocabulary);
  std::iota(ids.begin(), ids.end(), 0);
  std::swap(ids[1], ids[2]);
  return {ids, ids};
}

Models::Models(const DeviceOptions& device, Head head, const DraftOptions& options,
               Family target_family, Family draft_family)
    : target(random_target(target_family)), drafter(random_drafter(head, draft_family)) {
  engine =
      load_engine(device, *target_file(target), {drafter_file(drafter, target).get(), options});
  passed("loaded on ", engine->backend().description());
}

double Models::compare(std::span<const float> actual, std::span<const double> expected) const {
  expect(actual.size() == expected.size(), actual.size(), " logits, not ", expected.size());
  double squares = 0;
  for (const double logit : expected) squares += logit * logit;
  const double spread = std::sqrt(squares / static_cast<double>(expected.size()));
  const double tolerance = engine->backend().is_gpu() ? kCudaTolerance : kCpuTolerance;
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
