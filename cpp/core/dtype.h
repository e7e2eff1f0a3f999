#pragma once

#include <cstdint>
#include <string_view>

namespace draftline {

// The tensor types that the back ends compute with, under their GGUF ids. A file may hold others.
enum class DType : uint32_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  BF16 = 30,
};

inline constexpr DType kSupportedTypes[] = {DType::F32,  DType::F16,  DType::BF16, DType::Q8_0,
                                            DType::Q4_0, DType::Q4_1, DType::Q5_0, DType::Q5_1,
                                            DType::Q4_K, DType::Q5_K, DType::Q6_K};

struct TypeInfo {
  uint32_t id;
  std::string_view name;
  int block_values;
  int block_bytes;
};

// Null for an id that GGUF does not define.
const TypeInfo* find_type(uint32_t id);
const TypeInfo& type_info(DType type);
bool is_supported(DType type);

}  // namespace draftline
