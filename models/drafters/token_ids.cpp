#include "models/drafters/token_ids.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace draftline {
namespace {

constexpr auto kInt64 = static_cast<DType>(27);  // GGUF's id; nothing computes with it

std::vector<int32_t> checked_tokens(const Metadata& keys, const std::string& origin,
                                    std::vector<int64_t> ids, int vocabulary) {
  std::vector<int32_t> narrow(ids.begin(), ids.end());
  std::ranges::sort(ids);
  if (ids.front() < 0 || ids.back() >= vocabulary) {
    keys.refuse(Fault::Mismatch, origin, " holds ids from ", ids.front(), " to ", ids.back(),
                ", but the target has ", vocabulary, " tokens");
  }
  if (const auto twice = std::ranges::adjacent_find(ids); twice != ids.end()) {
    keys.refuse(Fault::Format, origin, " holds token ", *twice, " twice");
  }
  return narrow;
}

}  // namespace

std::vector<int32_t> tensor_tokens(TensorReader& file, const std::string& name, int vocabulary) {
  const int size = file.columns_of(name, vocabulary);
  const Tensor& tensor = file.find(name);
  if (tensor.type != kInt64 || tensor.shape != decltype(Tensor::shape){size, 1, 1, 1}) {
    file.keys().refuse(Fault::Format, "tensor ", name, " must be ", size, " token ids of type I64");
  }
  file.mark_used(tensor);
  std::vector<int64_t> ids(size);
  std::memcpy(ids.data(), tensor.data.data(), tensor.data.size());
  return checked_tokens(file.keys(), "tensor " + name, std::move(ids), vocabulary);
}

std::vector<int32_t> key_tokens(const Metadata& keys, const std::string& key, int vocabulary) {
  const std::vector<int> ids = keys.integers(key, 0, std::numeric_limits<int>::max());
  if (ids.empty()) keys.refuse(Fault::Format, key, " is empty");
  return checked_tokens(keys, key, {ids.begin(), ids.end()}, vocabulary);
}

}  // namespace draftline
