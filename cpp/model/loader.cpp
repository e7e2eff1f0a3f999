#include "model/loader.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "quant/blocks.h"

namespace draftline {
namespace {

using Shape = decltype(Tensor::shape);

// Kernels find a place in a buffer by a product of ints.
constexpr size_t kMaxBufferValues = size_t{1} << 30;
constexpr auto kInt64 = static_cast<DType>(27);  // GGUF's id; nothing computes with it

std::string spell(const Shape& shape) {
  const int rank = shape[3] > 1 ? 4 : shape[2] > 1 ? 3 : 2;
  std::string text = concat("[", shape[0]);
  for (int i = 1; i < rank; ++i) text += concat(", ", shape[i]);
  return text + "]";
}

// Some columns, as yet without data. A cut through a quantized block makes floats of them.
Tensor columns_at(const Tensor& whole, int first, int count) {
  const TypeInfo& info = type_info(whole.type);
  const bool aligned = first % info.block_values == 0 && count % info.block_values == 0;
  return {whole.name, aligned ? whole.type : DType::F32, {count, whole.rows(), 1, 1}, 2};
}

std::vector<std::byte> copy_columns(const Tensor& whole, int first, const Tensor& part) {
  const TypeInfo& kept = type_info(part.type);
  std::vector<std::byte> bytes;
  const auto size_of = [&](size_t values) { return values / kept.block_values * kept.block_bytes; };
  std::vector<float> floats(whole.columns());
  for (int64_t r = 0; r < whole.rows(); ++r) {
    const std::byte* row = whole.row(r);
    if (part.type != whole.type) {
      dequantize_row(whole.type, row, static_cast<int>(floats.size()), floats.data());
      row = reinterpret_cast<const std::byte*>(floats.data());
    }
    bytes.insert(bytes.end(), row + size_of(first), row + size_of(first + part.columns()));
  }
  return bytes;
}

}  // namespace

void Loader::alias(const std::string& name, const std::string& stored) {
  if (file_.find(stored)) aliases_.try_emplace(name, stored);
}

const std::string& Loader::stored_name(const std::string& name) const {
  const auto found = aliases_.find(name);
  return found == aliases_.end() ? name : found->second;
}

const Tensor& Loader::find(const std::string& name) const {
  const Tensor* tensor = file_.find(stored_name(name));
  if (!tensor) keys().refuse(Fault::Format, "tensor ", name, " is missing");
  return *tensor;
}

int Loader::rows_of(const std::string& name) const { return static_cast<int>(find(name).shape[1]); }

int Loader::columns_of(const std::string& name, int most) const {
  const int64_t columns = find(name).columns();
  if (columns < 1 || columns > most) {
    keys().refuse(Fault::Unsupported, "tensor ", name, " has rows of ", columns,
                  " values, outside 1 to ", most);
  }
  return static_cast<int>(columns);
}

const Tensor& Loader::take(const std::string& name, int columns, int rows, int planes) {
  const Tensor& tensor = find(name);
  if (!is_supported(tensor.type)) {
    keys().refuse(Fault::Unsupported, "tensor ", name, " has type ", type_info(tensor.type).name,
                  ", which is not supported");
  }
  if (const Shape wanted{columns, rows, planes, 1}; tensor.shape != wanted) {
    keys().refuse(Fault::Format, "tensor ", name, " has shape ", spell(tensor.shape),
                  ", but the keys call for ", spell(wanted));
  }
  mark_used(tensor);
  return tensor;
}

void Loader::count(const Tensor& matrix) { footprint_.weights += traits_.weight_bytes(matrix); }

void Loader::count_buffer(size_t values, size_t value_bytes) {
  if (values > kMaxBufferValues) {
    keys().refuse(Fault::Unsupported, "its sizes call for a working buffer of ", values,
                  " values; the limit is ", kMaxBufferValues);
  }
  footprint_.buffers += values * value_bytes;
}

const Weight* Loader::keep(std::unique_ptr<Weight> weight) {
  return storage_->weights.emplace_back(std::move(weight)).get();
}

const Weight* Loader::load(const Tensor& matrix) {
  if (matrix.columns() % kGroup != 0) {
    keys().refuse(Fault::Unsupported, "tensor ", matrix.name, " has rows of ", matrix.columns(),
                  " values; only multiples of ", kGroup, " are supported");
  }
  count(matrix);
  return backend_ ? keep(backend_->load(matrix)) : nullptr;
}

const Weight* Loader::load_mapped(const Tensor& matrix) {
  const Weight* weight = load(matrix);
  if (weight) MappedFile::release(matrix.data);
  return weight;
}

const Weight* Loader::matrix(const std::string& name, int inputs, int outputs) {
  return load_mapped(take(name, inputs, outputs));
}

std::vector<const Weight*> Loader::side_by_side(const std::string& name,
                                                const std::vector<int>& inputs, int outputs) {
  const Tensor& whole = take(name, std::reduce(inputs.begin(), inputs.end()), outputs);
  std::vector<const Weight*> parts;
  int first = 0;
  for (const int count : inputs) {
    Tensor part = columns_at(whole, first, count);
    std::vector<std::byte> bytes;
    if (backend_) part.data = bytes = copy_columns(whole, first, part);
    parts.push_back(load(part));
    first += count;
  }
  return parts;
}

const Weight* Loader::zeros(int inputs, int outputs) {
  const std::vector<float> values(static_cast<size_t>(inputs) * outputs);
  return load({"zeros", DType::F32, {inputs, outputs, 1, 1}, 2, std::as_bytes(std::span(values))});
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
    parts.push_back({load_mapped(part), bias ? bias + first : nullptr});
    first += count;
  }
  return parts;
}

RmsNorm Loader::norm(const std::string& stem, int size, float epsilon) {
  return {constants(host_vector(stem + ".weight", size)), epsilon};
}

std::vector<float> Loader::host_vector(const std::string& name, int size) {
  const Tensor& tensor = take(name, size, 1);
  std::vector<float> values(size);
  dequantize_row(tensor.type, tensor.row(0), size, values.data());
  return values;
}

const float* Loader::vector(const std::string& name, int columns, int rows, int planes) {
  const Tensor& tensor = take(name, columns, rows, planes);
  if (!backend_) return buffer<float>(tensor.rows() * columns);
  std::vector<float> values(tensor.rows() * columns);
  for (int64_t r = 0; r < tensor.rows(); ++r) {
    dequantize_row(tensor.type, tensor.row(r), columns, &values[r * columns]);
  }
  return constants(values);
}

const Weight* Loader::gather(const Tensor& matrix, std::span<const int32_t> rows) {
  Tensor part = matrix;
  part.shape[1] = std::ssize(rows);
  if (!backend_) {
    count(part);
    return nullptr;
  }
  std::vector<std::byte> bytes;
  bytes.reserve(rows.size() * matrix.row_bytes());
  for (const int32_t row : rows) bytes.insert(bytes.end(), matrix.row(row), matrix.row(row + 1));
  MappedFile::release(matrix.data);
  part.data = bytes;
  return load(part);
}

std::vector<int32_t> Loader::tensor_tokens(const std::string& name, int vocabulary) {
  const int size = columns_of(name, vocabulary);
  const Tensor& tensor = find(name);
  if (tensor.type != kInt64 || tensor.shape != Shape{size, 1, 1, 1}) {
    keys().refuse(Fault::Format, "tensor ", name, " must be ", size, " token ids of type I64");
  }
  mark_used(tensor);
  std::vector<int64_t> ids(size);
  std::memcpy(ids.data(), tensor.data.data(), tensor.data.size());
  return checked_tokens("tensor " + name, std::move(ids), vocabulary);
}

std::vector<int32_t> Loader::key_tokens(const std::string& key, int vocabulary) const {
  const std::vector<int> ids = keys().integers(key, 0, std::numeric_limits<int>::max());
  if (ids.empty()) keys().refuse(Fault::Format, key, " is empty");
  return checked_tokens(key, {ids.begin(), ids.end()}, vocabulary);
}

std::vector<int32_t> Loader::checked_tokens(const std::string& origin, std::vector<int64_t> ids,
                                            int vocabulary) const {
  std::vector<int32_t> narrow(ids.begin(), ids.end());
  std::ranges::sort(ids);
  if (ids.front() < 0 || ids.back() >= vocabulary) {
    keys().refuse(Fault::Mismatch, origin, " holds ids from ", ids.front(), " to ", ids.back(),
                  ", but the target has ", vocabulary, " tokens");
  }
  if (const auto twice = std::ranges::adjacent_find(ids); twice != ids.end()) {
    keys().refuse(Fault::Format, origin, " holds token ", *twice, " twice");
  }
  return narrow;
}

const int32_t* Loader::constants(std::span<const int32_t> values) {
  auto* device = buffer<int32_t>(values.size());
  if (device) backend_->upload(device, values.data(), values.size_bytes());
  return device;
}

const float* Loader::constants(std::span<const float> values) {
  footprint_.buffers += values.size_bytes();
  return backend_ ? storage_->floats.emplace_back(*backend_, values).data() : nullptr;
}

float* Loader::rows(int width) { return buffer<float>(size_t{kMaxRows} * width); }

Activations* Loader::activations(int width) {
  count_buffer(size_t{kMaxRows} * width, sizeof(float));
  return backend_ ? storage_->activations.emplace_back(backend_->activations(width)).get()
                  : nullptr;
}

float* Loader::shared_rows(const std::string& role, int width) {
  const auto [entry, fresh] = shared_rows_.try_emplace({role, width});
  if (fresh) entry->second = rows(width);
  return entry->second;
}

Activations* Loader::shared_activations(const std::string& role, int width) {
  const auto [entry, fresh] = shared_activations_.try_emplace({role, width});
  if (fresh) entry->second = activations(width);
  return entry->second;
}

void Loader::skip(const std::string& prefix) {
  for (const Tensor& tensor : file_.tensors()) {
    if (tensor.name.starts_with(prefix)) taken_.insert(tensor.name);
  }
}

void Loader::refuse_leftovers() const {
  for (const Tensor& tensor : file_.tensors()) {
    if (!taken_.contains(tensor.name)) {
      keys().refuse(Fault::Unsupported, "tensor ", tensor.name, " has no use in this architecture");
    }
  }
}

}  // namespace draftline
