#include "gguf_writer.h"

#include <fstream>

#include "core/portable.h"
#include "smoke.h"

namespace draftline::smoke {
namespace {

enum ValueType : uint32_t { kU32 = 4, kI32, kF32, kBool, kString, kArray };

constexpr uint32_t kVersion = 3;
constexpr uint32_t kTensorF32 = 0;
constexpr size_t kAlignment = 32;

template <typename... Values>
void put(std::string& out, Values... values) {
  (out.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

void put_text(std::string& out, std::string_view text) {
  put(out, uint64_t{text.size()});
  out += text;
}

void align(std::string& out) { out.resize(round_up(out.size(), kAlignment)); }

}  // namespace

void GgufWriter::begin_key(std::string_view key, uint32_t type) {
  ++key_count_;
  put_text(keys_, key);
  put(keys_, type);
}

void GgufWriter::add_integer(std::string_view key, uint32_t value) {
  begin_key(key, kU32);
  put(keys_, value);
}

void GgufWriter::add_real(std::string_view key, float value) {
  begin_key(key, kF32);
  put(keys_, value);
}

void GgufWriter::add_text(std::string_view key, std::string_view value) {
  begin_key(key, kString);
  put_text(keys_, value);
}

void GgufWriter::add_integers(std::string_view key, const std::vector<int32_t>& values) {
  begin_key(key, kArray);
  put(keys_, kI32, uint64_t{values.size()});
  for (const int32_t value : values) put(keys_, value);
}

void GgufWriter::add_flags(std::string_view key, const std::vector<bool>& values) {
  begin_key(key, kArray);
  put(keys_, kBool, uint64_t{values.size()});
  for (const bool value : values) put(keys_, uint8_t{value});
}

void GgufWriter::add_tensor(std::string_view name, uint64_t columns,
                            const std::vector<float>& values, uint64_t planes) {
  ++tensor_count_;
  put_text(tensors_, name);
  put(tensors_, uint32_t{3}, columns, uint64_t{values.size() / columns / planes}, planes,
      kTensorF32, uint64_t{data_.size()});
  for (const float value : values) put(data_, value);
  align(data_);
}

void GgufWriter::write(const std::string& path) const {
  std::string header = "GGUF";
  put(header, kVersion, tensor_count_, key_count_);
  header += keys_ + tensors_;
  align(header);
  std::ofstream file(path, std::ios::binary);
  file << header << data_ << std::flush;
  expect(file.good(), "cannot write ", path);
}

}  // namespace draftline::smoke
