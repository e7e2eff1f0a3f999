#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>

#include "bindings/bindings.h"
#include "cpu/backend.h"
#include "cuda/gemm/weight_bytes.h"
#include "gguf/gguf_file.h"
#include "models/registry.h"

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

struct Description : ModelShape {
  std::string role;
  std::string architecture;
  std::vector<int> taps;  // a drafter's
  int block_size = 0;
  size_t cpu_weight_bytes = 0;
  size_t cuda_weight_bytes = 0;

  size_t cache_bytes_per_token() const {
    size_t bytes = 0;
    for (const Attention& layer : cache) bytes += layer.page_bytes() / kPageSize;
    return bytes;
  }
  std::vector<int> cache_windows() const {
    std::vector<int> windows;
    windows.reserve(cache.size());
    for (const Attention& layer : cache) windows.push_back(layer.window);
    return windows;
  }
  // Latent attention keeps tracks instead of a cache, and the first is a layer's window.
  int latent_window() const { return aux_caches.empty() ? 0 : aux_caches.front().window; }
  size_t recurrent_layers() const { return recurrent_layouts.size(); }
  // The most that one sequence keeps, when it is drafted in blocks of the usual 16 rows.
  size_t state_bytes(int length) const {
    if (length < 0 || length > kMaxContext) throw py::value_error("length is out of range");
    return role == "target" ? target_bytes(length, 15) : draft_bytes(length, 16, false);
  }
};

// Checks a file as loading it would, without touching its weights.
Description describe(const FileOrPath& source) {
  const std::shared_ptr<GgufFile> opened = open_file(source);
  const GgufFile& file = *opened;
  Loader loader(file, cpu::traits());
  const std::string architecture = file.metadata().text("general.architecture");
  const auto drafter = is_drafter(file.metadata()) ? load_drafter(loader, nullptr) : nullptr;
  Description model = drafter ? Description{drafter->shape(), "drafter", architecture,
                                            drafter->aux_hidden().depths, drafter->block_size()}
                              : Description{load_target(loader)->shape(), "target", architecture};
  for (const Tensor& tensor : file.tensors()) {
    const bool matrix = tensor.rank > 1 && is_supported(tensor.type);
    model.cpu_weight_bytes += matrix ? cpu::traits().weight_bytes(tensor) : tensor.data.size();
    model.cuda_weight_bytes += matrix ? cuda_bytes(tensor) : tensor.data.size();
  }
  return model;
}

}  // namespace

void bind_files(py::module_& module) {
  py::class_<Description>(module, "Description")
      .def_readonly("role", &Description::role)
      .def_readonly("architecture", &Description::architecture)
      .def_readonly("layers", &Description::layers)
      .def_readonly("width", &Description::hidden_size)
      .def_readonly("vocabulary", &Description::vocabulary)
      .def_readonly("context", &Description::context)
      .def_readonly("taps", &Description::taps)
      .def_readonly("block_size", &Description::block_size)
      .def_readonly("cpu_weight_bytes", &Description::cpu_weight_bytes)
      .def_readonly("cuda_weight_bytes", &Description::cuda_weight_bytes)
      .def_property_readonly("cache_bytes_per_token", &Description::cache_bytes_per_token)
      .def_property_readonly("cache_windows", &Description::cache_windows)
      .def_property_readonly("latent_window", &Description::latent_window)
      .def_property_readonly("recurrent_layers", &Description::recurrent_layers)
      .def_property_readonly("state_bytes_per_token", &Description::bytes_per_token)
      .def("state_bytes", &Description::state_bytes);
  module.def("describe", describe);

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
}

}  // namespace draftline::bindings
