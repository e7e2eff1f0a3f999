// Reads the tokens that a drafter with a reduced vocabulary can draft. They must be distinct, and
// in the target's vocabulary.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/tensor_reader.h"

namespace draftline {

std::vector<int32_t> tensor_tokens(TensorReader& file, const std::string& name, int vocabulary);
std::vector<int32_t> key_tokens(const Metadata& keys, const std::string& key, int vocabulary);

}  // namespace draftline
