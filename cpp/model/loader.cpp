#include "model/loader.h"

#include <numeric>

#include "model/matrix_parts.h"
#include "quant/blocks.h"

namespace draftline {

const Weight* Loader::upload(const Tensor& matrix) {
  if (!matrix.scales.empty()) require(traits().weight_scales(), "tensor " + matrix.name);
  const bool in_host = placement_.in_host.contains(matrix.name);
  const size_t whole = traits().weight_bytes(widened(matrix, nullptr));
  return weight(whole - (in_host ? offloaded_bytes(matrix) : 0), [&](Backend& backend) {
    HostBytes bytes;
    const Tensor wide = widened(matrix, &bytes);
    return in_host ? backend.offloading()->load_to_host(wide) : backend.load(wide);
  });
}

size_t Loader::offloaded_bytes(const Tensor& matrix) const {
  return traits().offloaded_bytes(widened(matrix, nullptr));
}

void Loader::check_columns(const Tensor& matrix) const {
  if (matrix.columns() % kGroup != 0) {
    keys().refuse(Fault::Unsupported, "tensor ", matrix.name, " has rows of ", matrix.columns(),
                  " values; only multiples of ", kGroup, " are supported");
  }
}

const Weight* Loader::load(const Tensor& matrix) {
  check_columns(matrix);
  require(traits().matmul(widened(matrix, nullptr)), "tensor " + matrix.name);
  return upload(matrix);
}

void Loader::release(const Tensor& mapped) const {
  if (!is_dry_run()) MappedFile::release(mapped.data);
}

const Weight* Loader::load_mapped(const Tensor& matrix,
                                  std::vector<Offloadable::Matrix>* candidates) {
  const Weight* loaded = load(matrix);
  release(matrix);
  if (!candidates) return loaded;
  // The parts of a fused tensor count as one.
  if (candidates->empty() || candidates->back().name != matrix.name)
    candidates->push_back({matrix.name, 0});
  candidates->back().bytes += offloaded_bytes(matrix);
  return loaded;
}

const Weight* Loader::matrix(const std::string& name, int inputs, int outputs) {
  return load_mapped(take_matrix(name, inputs, outputs), &offloadable_.matrices);
}

const Weight* Loader::lm_head(const std::string& name, int inputs, int outputs) {
  return load_mapped(take_matrix(name, inputs, outputs), nullptr);
}

const Weight* Loader::table(const std::string& name, int inputs, int outputs) {
  return load_mapped(take_matrix(name, inputs, outputs), &offloadable_.tables);
}

const Weight* Loader::expert_matrices(const std::string& name, int inputs, int outputs,
                                      int experts) {
  const Tensor& stack = take_matrix(name, inputs, outputs, experts);
  check_columns(stack);
  const Weight* loaded = upload(stack);
  release(stack);
  return loaded;
}

void Loader::place_experts(Experts& experts, const std::vector<std::string>& names) {
  Offloadable::ExpertLayer layer{names, "", experts.count, 0};
  for (const std::string& name : names) {
    const Tensor& stack = find(name);
    layer.kind += concat(type_info(stack.type).name, " ", stack.columns(), "x", stack.shape[1], "x",
                         experts.count, ";");
    layer.expert_bytes += offloaded_bytes(stack) / experts.count;
  }
  offloadable_.expert_layers.push_back(layer);
  if (!placement_.in_host.contains(names.front())) return;

  const auto [layers, slots] = placement_.caches.at(layer.kind);
  OpenCache& open = caches_[layer.kind];
  if (open.layers == 0)
    open.cache = expert_cache(slots * layer.expert_bytes, experts, layers, slots);
  experts.cache = open.cache;
  experts.cache_layer = open.layers++;
}

std::vector<const Weight*> Loader::side_by_side(const std::string& name,
                                                const std::vector<int>& inputs, int outputs) {
  const Tensor& whole = take_matrix(name, std::reduce(inputs.begin(), inputs.end()), outputs);
  std::vector<const Weight*> parts;
  int first = 0;
  for (const int count : inputs) {
    HostBytes bytes;
    parts.push_back(load(slice_columns(whole, first, count, is_dry_run() ? nullptr : &bytes)));
    first += count;
  }
  return parts;
}

const Weight* Loader::gather(const Tensor& matrix, std::span<const int32_t> rows) {
  HostBytes bytes;
  const Tensor part = gather_rows(matrix, rows, is_dry_run() ? nullptr : &bytes);
  release(matrix);
  return load(part);
}

const Weight* Loader::concatenate(std::span<const Tensor* const> parts) {
  HostBytes bytes;
  const Tensor joined = concatenate_rows(parts, is_dry_run() ? nullptr : &bytes);
  for (const Tensor* part : parts) release(*part);
  return load(joined);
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
  const Tensor& whole = take_matrix(stem + ".weight", inputs, total);
  const float* bias = has(stem + ".bias") ? constants(host_vector(stem + ".bias", total)) : nullptr;
  std::vector<Linear> parts;
  int first = 0;
  for (const int count : outputs) {
    Tensor part = whole;
    part.shape[1] = count;
    part.data = {whole.row(first), count * whole.row_bytes()};
    parts.push_back({load_mapped(part, &offloadable_.matrices), bias ? bias + first : nullptr});
    first += count;
  }
  return parts;
}

RmsNorm Loader::norm(const std::string& stem, int size, float epsilon) {
  return {constants(host_vector(stem + ".weight", size)), epsilon};
}

const float* Loader::vector(const std::string& name, int columns, int rows, int planes) {
  const Tensor& tensor = take(name, columns, rows, planes);
  return is_dry_run() ? buffer<float>(tensor.rows() * columns) : constants(dequantized(tensor));
}

}  // namespace draftline
