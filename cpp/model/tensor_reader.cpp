#include "model/tensor_reader.h"

#include <utility>

#include "model/matrix_parts.h"
#include "quant/widen.h"

namespace draftline {
namespace {

using Shape = decltype(Tensor::shape);

std::string format_shape(const Shape& shape) {
  const int rank = shape[3] > 1 ? 4 : shape[2] > 1 ? 3 : 2;
  std::string text = concat("[", shape[0]);
  for (int i = 1; i < rank; ++i) text += concat(", ", shape[i]);
  return text + "]";
}

}  // namespace

TensorReader::TensorReader(const GgufFile& file) : file_(file) {
  replace_keys(file.metadata().entries());
}

void TensorReader::replace_keys(Metadata::Entries entries) {
  keys_ = {file_.path(), std::move(entries)};
  keys_.track_reads();
}

void TensorReader::alias(const std::string& name, const std::string& stored) {
  if (file_.find(stored)) aliases_.try_emplace(name, stored);
}

const std::string& TensorReader::stored_name(const std::string& name) const {
  const auto found = aliases_.find(name);
  return found == aliases_.end() ? name : found->second;
}

const Tensor& TensorReader::find(const std::string& name) const {
  const Tensor* tensor = file_.find(stored_name(name));
  if (!tensor) keys().refuse(Fault::Format, "tensor ", name, " is missing");
  return *tensor;
}

int TensorReader::rows_of(const std::string& name) const {
  return static_cast<int>(find(name).shape[1]);
}

int TensorReader::columns_of(const std::string& name, int most) const {
  const int64_t columns = find(name).columns();
  if (columns < 1 || columns > most) {
    keys().refuse(Fault::Unsupported, "tensor ", name, " has rows of ", columns,
                  " values, outside 1 to ", most);
  }
  return static_cast<int>(columns);
}

const Tensor& TensorReader::take(const std::string& name, int columns, int rows, int planes) {
  const Tensor& tensor = find(name);
  if (!is_supported(widened_type(tensor.type))) {
    keys().refuse(Fault::Unsupported, "tensor ", name, " has type ", type_info(tensor.type).name,
                  ", which is not supported");
  }
  if (const Shape wanted{columns, rows, planes, 1}; tensor.shape != wanted) {
    keys().refuse(Fault::Format, "tensor ", name, " has shape ", format_shape(tensor.shape),
                  ", but the keys call for ", format_shape(wanted));
  }
  mark_used(tensor);
  return tensor;
}

const Tensor& TensorReader::take_matrix(const std::string& name, int columns, int rows,
                                        int planes) {
  const Tensor& stored = take(name, columns, rows, planes);
  const std::string stem = name.substr(0, name.rfind(".weight"));
  // An input scale is only for hardware that quantizes activations to the weights' type too.
  if (has(stem + ".input_scale")) mark_used(find(stem + ".input_scale"));
  if (!has(stem + ".scale") || claimed_scales_.contains(stem)) return stored;
  Tensor& scaled = scaled_.try_emplace(name, stored).first->second;
  scaled.scales = host_vector(stem + ".scale", planes);
  return scaled;
}

std::vector<float> TensorReader::claim_scale(const std::string& stem, int size) {
  claimed_scales_.insert(stem);
  return host_vector(stem + ".scale", size);
}

std::vector<float> TensorReader::host_vector(const std::string& name, int size) {
  return dequantized(take(name, size, 1));
}

void TensorReader::skip(const std::string& prefix) {
  for (const Tensor& tensor : file_.tensors()) {
    if (tensor.name.starts_with(prefix)) taken_.insert(tensor.name);
  }
}

void TensorReader::refuse_leftovers() const {
  for (const Tensor& tensor : file_.tensors()) {
    if (!taken_.contains(tensor.name)) {
      keys().refuse(Fault::Unsupported, "tensor ", tensor.name, " has no use in this architecture");
    }
  }
}

}  // namespace draftline
