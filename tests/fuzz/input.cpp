// Turns a fuzzer's input, which is only a GGUF header, into a whole file in memory, and encodes
// edited headers.
#include "input.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <system_error>

#include "core/portable.h"

namespace draftline::fuzz {
namespace {

constexpr std::string_view kMagic{"GGUF\3\0\0\0", 8};
constexpr size_t kAlignment = 32;
constexpr size_t kSparseBytes = size_t{1} << 40;
constexpr size_t kMostFilled = size_t{6} << 20;
constexpr size_t kPatternWords = 1021;

void require(bool holds, const char* call) {
  if (!holds) throw std::system_error(errno, std::generic_category(), call);
}

template <typename T>
void put(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put(std::string& out, std::string_view text) {
  put(out, uint64_t{text.size()});
  out += text;
}

template <typename T>
constexpr uint32_t kValueType = std::is_same_v<T, bool>       ? 7
                                : std::is_same_v<T, uint64_t> ? 10
                                : std::is_same_v<T, int64_t>  ? 11
                                : std::is_same_v<T, double>   ? 12
                                                              : 8;
constexpr uint32_t kArray = 9;

template <typename T>
void put_value(std::string& out, T value) {
  put(out, kValueType<T>);
  put(out, value);
}

template <typename T>
void put_value(std::string& out, const std::vector<T>& values) {
  put(out, kArray);
  put(out, kValueType<T>);
  put(out, uint64_t{values.size()});
  for (const T value : values) put(out, value);
}

// The key fuzz.noise chooses the weights: 0 for modest numbers in every type, or else the seed of
// arbitrary bits, with their NaNs and infinities.
std::vector<uint32_t> pattern(int noise) {
  std::mt19937 random(noise);
  std::vector<uint32_t> words(kPatternWords);
  for (uint32_t& word : words) word = noise != 0 ? random() : (random() & 0x83AB83ABU) | 0x3C003800;
  return words;
}

template <typename T>
void count_up(std::span<std::byte> data, int64_t period) {
  for (size_t i = 0; i < data.size() / sizeof(T); ++i) {
    const auto value = static_cast<T>(i % period);
    std::memcpy(&data[i * sizeof(T)], &value, sizeof(T));
  }
}

}  // namespace

std::vector<std::string_view> split_headers(std::string_view input) {
  const size_t second = input.find(kMagic, 1);
  if (second == std::string_view::npos) return {input};
  return {input.substr(0, second), input.substr(second)};
}

std::string Header::encode() const {
  std::string out(kMagic);
  put(out, uint64_t{tensors.size()});
  put(out, uint64_t{keys.size()});
  for (const auto& [key, value] : keys) {
    put(out, std::string_view(key));
    std::visit([&](const auto& each) { put_value(out, each); }, value);
  }
  uint64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    put(out, std::string_view(tensor.name));
    put(out, static_cast<uint32_t>(tensor.rank));
    for (int i = 0; i < tensor.rank; ++i) put(out, tensor.shape[i]);
    put(out, tensor.type);
    put(out, offset);
    const TypeInfo& type = type_info(tensor.type);
    uint64_t bytes = type.block_bytes;
    for (const int64_t extent : tensor.shape) bytes *= extent;
    offset += round_up(bytes / type.block_values, kAlignment);
  }
  return out;
}

MemoryFile::MemoryFile(std::string_view header)
    : descriptor_(memfd_create("gguf", 0)), path_(concat("/proc/self/fd/", descriptor_)) {
  require(descriptor_ >= 0, "memfd_create");
  require(ftruncate(descriptor_, kSparseBytes) == 0, "ftruncate");
  void* start = mmap(nullptr, kSparseBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  require(start != MAP_FAILED, "mmap");
  bytes_ = {static_cast<std::byte*>(start), kSparseBytes};
  std::ranges::copy(header, static_cast<char*>(start));
}

MemoryFile::~MemoryFile() {
  munmap(bytes_.data(), kSparseBytes);
  close(descriptor_);
}

bool MemoryFile::fill() {
  const auto [keys, tensors] = parse();
  const auto offset_of = [&](const Tensor& tensor) { return tensor.data.data() - bytes_.data(); };
  size_t end = 0;
  for (const Tensor& tensor : tensors) end = std::max(end, offset_of(tensor) + tensor.data.size());
  if (end == 0 || end > kMostFilled) return false;

  const int noise = keys.integer("fuzz.noise", 0, 1 << 30, 0);
  const std::vector<uint32_t> words = pattern(noise);
  const auto piece = std::as_bytes(std::span(words));
  for (const Tensor& tensor : tensors) {
    const auto data = bytes_.subspan(offset_of(tensor), tensor.data.size());
    const std::string_view type = type_info(tensor.type).name;
    if (type == "I32") {
      count_up<int32_t>(data, 1 + (noise != 0 ? noise % 16 : tensor.columns() - 1));
    } else if (type == "I64") {
      count_up<int64_t>(data, noise != 0 ? noise : tensor.columns());
    } else {
      for (size_t at = 0; at < data.size(); at += piece.size()) {
        std::memcpy(&data[at], piece.data(), std::min(piece.size(), data.size() - at));
      }
    }
  }
  require(ftruncate(descriptor_, static_cast<off_t>(end)) == 0, "ftruncate");
  bytes_ = bytes_.first(end);
  return true;
}

}  // namespace draftline::fuzz
