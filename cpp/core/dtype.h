// GGUF's tensor types and their block sizes.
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
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  IQ1_M = 29,
  BF16 = 30,
  TQ1_0 = 34,
  TQ2_0 = 35,
  MXFP4 = 39,
  NVFP4 = 40,
};

inline constexpr DType kSupportedTypes[] = {
    DType::F32,     DType::F16,   DType::BF16,   DType::Q8_0,    DType::Q4_0,   DType::Q4_1,
    DType::Q5_0,    DType::Q5_1,  DType::Q2_K,   DType::Q3_K,    DType::Q4_K,   DType::Q5_K,
    DType::Q6_K,    DType::IQ1_S, DType::IQ1_M,  DType::IQ2_XXS, DType::IQ2_XS, DType::IQ2_S,
    DType::IQ3_XXS, DType::IQ3_S, DType::IQ4_NL, DType::IQ4_XS,  DType::TQ1_0,  DType::TQ2_0,
    DType::MXFP4,   DType::NVFP4};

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
