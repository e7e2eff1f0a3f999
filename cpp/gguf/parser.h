// Parses a GGUF header, trusting none of its counts, sizes or offsets.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "gguf/metadata.h"

namespace draftline {

struct GgufContents {
  Metadata metadata;
  std::vector<Tensor> tensors;
};

// Parses one GGUF file's bytes, trusting none of them. The result points into `bytes`.
GgufContents parse_gguf(const std::string& path, std::span<const std::byte> bytes);

}  // namespace draftline
