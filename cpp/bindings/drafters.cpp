// What finding and training drafters need of the runtime.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <bit>

#include "bindings/bindings.h"
#include "engine/hidden_states.h"
#include "facade/draftline.h"

namespace py = pybind11;
using namespace py::literals;

namespace draftline::bindings {

void bind_drafters(py::module_& module) {
  module.def("has_mtp_head", [](const FileOrPath& file) { return has_mtp_head(*open_file(file)); });
  module.def("is_mtp_sidecar",
             [](const FileOrPath& file) { return is_mtp_sidecar(*open_file(file)); });
  // The output is a PyTorch tensor on the engine's device, so it comes as an address and a count.
  module.def(
      "write_hidden_states",
      [](Engine& engine, const std::vector<std::vector<int32_t>>& texts,
         const std::vector<int>& depths, uintptr_t address, size_t count) {
        write_hidden_states(engine, texts, depths, {std::bit_cast<float*>(address), count});
      },
      "engine"_a, "texts"_a, "depths"_a, "address"_a, "count"_a,
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace draftline::bindings
