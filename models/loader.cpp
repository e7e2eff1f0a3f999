#include "models/loader.h"

#include <numeric>

#include "core/blocks.h"

namespace draftline {

const Tensor& Loader::find(const std::string& name) const {
  const Tensor* tensor = file_.find(name);
  if (!tensor) keys().refuse(Fault::Format, "tensor ", name, " is missing");
  return *tensor;
}

int Loader::rows_of(const std::string& name) const { return static_cast<int>(find(name).shape[1]); }

const Tensor& Loader::take(const std::string& name, int columns, int rows) {
  const Tensor& tensor = find(name);
  if (!is_supported(tensor.type)) {
    keys().refuse(Fault::Unsupported, "tensor ", name, " has type ", type_info(tensor.type).name,
                  ", which is not supported");
  }
  if (tensor.shape != std::array<int64_t, 4>{columns, rows, 1, 1}) {
    keys().refuse(Fault::Format, "tensor ", name, " has shape [", tensor.columns(), ", ",
                  tensor.rows(), "], but the keys call for [", columns, ", ", rows, "]");
  }
  taken_.insert(name);
  return tensor;
}

const Weight* Loader::load(const Tensor& matrix) {
  if (matrix.columns() % kGroup != 0) {
    keys().refuse(Fault::Unsupported, "tensor ", matrix.name, " has rows of ", matrix.columns(),
                  " values; only multiples of ", kGroup, " are supported");
  }
  if (!backend_) return nullptr;
  storage_->weights.push_back(backend_->load(matrix));
  MappedFile::release(matrix.data);
  return storage_->weights.back().get();
}

const Weight* Loader::matrix(const std::string& name, int inputs, int outputs) {
  return load(take(name, inputs, outputs));
}

Linear Loader::linear(const std::string& stem, int inputs, int outputs) {
  return stacked(stem, inputs, {outputs}).front();
}

std::vector<Linear> Loader::stacked(const std::string& stem, int inputs,
                                    const std::vector<int>& outputs) {
  const int total = std::reduce(outputs.begin(), outputs.end());
  const Tensor& whole = take(stem + ".weight", inputs, total);
  const float* bias = has(stem + ".bias") ? constants(host_vector(stem + ".bias", total)) : nullptr;
  std::vector<Linear> parts;
  int first = 0;
  for (const int count : outputs) {
    Tensor part = whole;
    part.shape[1] = count;
    part.data = {whole.row(first), count * whole.row_bytes()};
    parts.push_back({load(part), bias ? bias + first : nullptr});
    first += count;
  }
  return parts;
}

Norm Loader::norm(const std::string& stem, int size, float epsilon) {
  return {constants(host_vector(stem + ".weight", size)), epsilon};
}

std::vector<float> Loader::host_vector(const std::string& name, int size) {
  const Tensor& tensor = take(name, size, 1);
  std::vector<float> values(size);
  dequantize_row(tensor.type, tensor.row(0), size, values.data());
  return values;
}

const float* Loader::constants(std::span<const float> values) {
  return backend_ ? storage_->floats.emplace_back(*backend_, values).data() : nullptr;
}

float* Loader::rows(int width) {
  return backend_ ? storage_->floats.emplace_back(*backend_, size_t{kMaxRows} * width).data()
                  : nullptr;
}

Activations* Loader::activations(int width) {
  return backend_ ? storage_->activations.emplace_back(backend_->activations(width)).get()
                  : nullptr;
}

void Loader::refuse_leftovers() const {
  for (const Tensor& tensor : file_.tensors()) {
    if (!taken_.contains(tensor.name)) {
      keys().refuse(Fault::Unsupported, "tensor ", tensor.name, " has no use in this architecture");
    }
  }
}

}  // namespace draftline
