#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace draftline::smoke {

// Just enough of GGUF for test models: a few kinds of key, and F32 tensors.
class GgufWriter {
 public:
  void add_integer(std::string_view key, uint32_t value);
  void add_real(std::string_view key, float value);
  void add_text(std::string_view key, std::string_view value);
  void add_integers(std::string_view key, const std::vector<int32_t>& values);
  void add_flags(std::string_view key, const std::vector<bool>& values);
  void add_tensor(std::string_view name, uint64_t columns, const std::vector<float>& values,
                  uint64_t planes = 1);

  void write(const std::string& path) const;

 private:
  void begin_key(std::string_view key, uint32_t type);

  uint64_t key_count_ = 0;
  uint64_t tensor_count_ = 0;
  std::string keys_, tensors_, data_;
};

}  // namespace draftline::smoke
