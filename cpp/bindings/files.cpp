// Binds what needs no loaded model: reading a GGUF file, describing its model, checking that the
// model fits a device, and encoding K-quants.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>

#include "bindings/bindings.h"
#include "facade/draftline.h"
#include "quant/k_quants.h"

namespace py = pybind11;

namespace draftline::bindings {
namespace {

// Unlike a Tensor, it may outlive its file.
struct TensorInfo {
  py::str name;
  py::tuple shape;
  std::string_view type;
  size_t nbytes;
};

struct ToPython {
  py::object operator()(std::string_view text) const { return to_str(text); }
  py::object operator()(const std::vector<std::string_view>& texts) const {
    py::list list;
    for (const std::string_view text : texts) list.append(to_str(text));
    return list;
  }
  py::object operator()(const auto& value) const { return py::cast(value); }
};

py::dict metadata(const GgufFile& file) {
  py::dict keys;
  for (const auto& [key, value] : file.metadata().entries()) {
    keys[to_str(key)] = std::visit(ToPython{}, value);
  }
  return keys;
}

std::vector<TensorInfo> tensors(const GgufFile& file) {
  std::vector<TensorInfo> list;
  for (const Tensor& tensor : file.tensors()) {
    const std::vector shape(tensor.shape.begin(), tensor.shape.begin() + tensor.rank);
    list.push_back({to_str(tensor.name), py::tuple(py::cast(shape)), type_info(tensor.type).name,
                    tensor.data.size()});
  }
  return list;
}

py::bytes tensor_bytes(const GgufFile& file, const std::string& name) {
  const Tensor* tensor = file.find(name);
  if (!tensor) fail(Fault::Format, file.path(), ": tensor ", name, " is missing");
  return {reinterpret_cast<const char*>(tensor->data.data()), tensor->data.size()};
}

using Floats = py::array_t<float, py::array::c_style>;

void encode_blocks(uint32_t type, const Floats& values, const Floats& importance,
                   py::array_t<uint8_t, py::array::c_style>& blocks) {
  const std::span in(values.data(), values.size());
  const std::span weights(importance.data(), importance.size());
  const std::span out(blocks.mutable_data(), blocks.size());
  const py::gil_scoped_release unlocked;
  encode_k_quant(static_cast<DType>(type), in, weights, std::as_writable_bytes(out));
}

size_t cache_bytes_per_token(const ModelDescription& model) {
  size_t bytes = 0;
  for (const Attention& layer : model.cache) bytes += layer.page_bytes() / kPageSize;
  return bytes;
}

std::vector<int> cache_windows(const ModelDescription& model) {
  std::vector<int> windows(model.cache.size());
  std::ranges::transform(model.cache, windows.begin(), &Attention::window);
  return windows;
}

// Latent attention keeps only auxiliary caches, and the first is a layer's sliding window.
int latent_window(const ModelDescription& model) {
  return model.aux_caches.empty() ? 0 : model.aux_caches.front().window;
}

// The most that one sequence keeps, when it is drafted in blocks of the usual 16 rows.
size_t state_bytes(const ModelDescription& model, int length) {
  if (length < 0 || length > kMaxContext) throw py::value_error("length is out of range");
  return model.role == "target" ? model.target_bytes(length, 15)
                                : model.draft_bytes(length, 16, false);
}

}  // namespace

void bind_files(py::module_& module) {
  py::enum_<KvType>(module, "KvType").value("F16", KvType::F16).value("Q8", KvType::Q8);

  using Description = ModelDescription;
  py::class_<Description>(module, "Description")
      .def_readonly("role", &Description::role)
      .def_readonly("architecture", &Description::architecture)
      .def_readonly("layers", &Description::layers)
      .def_readonly("hidden_size", &Description::hidden_size)
      .def_readonly("vocabulary", &Description::vocabulary)
      .def_readonly("context", &Description::context)
      .def_readonly("aux_depths", &Description::aux_depths)
      .def_readonly("block_size", &Description::block_size)
      .def_readonly("cpu_weight_bytes", &Description::cpu_weight_bytes)
      .def_readonly("cuda_weight_bytes", &Description::cuda_weight_bytes)
      .def_property_readonly("cache_bytes_per_token", cache_bytes_per_token)
      .def_property_readonly("cache_windows", cache_windows)
      .def_property_readonly("latent_window", latent_window)
      .def_property_readonly("recurrent_layers",
                             [](const Description& self) { return self.recurrent_layouts.size(); })
      .def_property_readonly("state_bytes_per_token", &Description::bytes_per_token)
      .def("state_bytes", state_bytes);
  module.def(
      "describe",
      [](const FileOrPath& file, KvType kv_type) { return describe(*open_file(file), kv_type); },
      py::arg("file"), py::arg("kv_type") = KvType::F16);

  py::class_<DeviceOptions>(module, "DeviceOptions")
      .def(py::init<std::string, int, std::string, KvType, std::optional<size_t>,
                    std::optional<int>>(),
           py::arg("device"), py::arg("threads") = 0, py::arg("kernels") = "",
           py::arg("kv_type") = KvType::F16, py::arg("gpu_memory") = py::none(),
           py::arg("context") = py::none());

  py::class_<Offloaded>(module, "Offloaded")
      .def_readonly("tables", &Offloaded::tables)
      .def_readonly("experts", &Offloaded::experts)
      .def_readonly("cached_experts", &Offloaded::cached_experts)
      .def_readonly("resident_context", &Offloaded::resident_context)
      .def_readonly("matrices", &Offloaded::matrices);

  py::class_<Fit>(module, "Fit")
      .def_readonly("offloaded", &Fit::offloaded)
      .def_readonly("device", &Fit::device)
      .def_readonly("free_bytes", &Fit::free_bytes)
      .def_readonly("needed_bytes", &Fit::needed_bytes)
      .def_readonly("context", &Fit::context)
      .def_readonly("longest_context", &Fit::longest_context);
  module.def("fit", [](const DeviceOptions& device, const FileOrPath& target,
                       const std::optional<FileOrPath>& drafter) {
    return fit(device, *open_file(target), drafter ? open_file(*drafter).get() : nullptr);
  });

  py::class_<TensorInfo>(module, "TensorInfo")
      .def_readonly("name", &TensorInfo::name)
      .def_readonly("shape", &TensorInfo::shape)
      .def_readonly("type", &TensorInfo::type)
      .def_readonly("nbytes", &TensorInfo::nbytes);

  py::class_<GgufFile, std::shared_ptr<GgufFile>>(module, "GgufFile")
      .def(py::init([](const std::filesystem::path& path) {
        return std::make_shared<GgufFile>(path.string());
      }))
      .def_property_readonly(
          "path", [](const GgufFile& self) { return std::filesystem::path(self.path()); })
      .def("metadata", metadata)
      .def("tensors", tensors)
      .def("tensor_bytes", tensor_bytes);
  module.def("encode_k_quant", encode_blocks, py::arg("type"), py::arg("values"),
             py::arg("importance"), py::arg("blocks").noconvert());
}

}  // namespace draftline::bindings
