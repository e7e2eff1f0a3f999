// The entry point of draftline._core, and the translation of each Fault into a Python exception.
#include "bindings/bindings.h"
#include "core/error.h"

namespace py = pybind11;

namespace draftline::bindings {
namespace {

py::object exception_class(Fault fault) {
  const auto from = [](const char* module, const char* name) -> py::object {
    return py::module_::import(module).attr(name);
  };
  switch (fault) {
    case Fault::Argument:
      return from("builtins", "ValueError");
    case Fault::MissingFile:
      return from("builtins", "FileNotFoundError");
    case Fault::Format:
      return from("draftline.errors", "FormatError");
    case Fault::Unsupported:
      return from("draftline.errors", "UnsupportedError");
    case Fault::Mismatch:
      return from("draftline.errors", "MismatchError");
    case Fault::Device:
      return from("draftline.errors", "DeviceError");
    case Fault::Context:
      return from("draftline.errors", "ContextError");
    case Fault::Numeric:
      return from("draftline.errors", "NumericError");
  }
  return from("draftline.errors", "Error");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    py::set_error(exception_class(error.fault()), to_str(error.what(), "backslashreplace"));
  }
}

}  // namespace
}  // namespace draftline::bindings

PYBIND11_MODULE(_core, module) {
  module.doc() = "draftline's runtime, in token ids. The public interface wraps it.";
  py::register_local_exception_translator(draftline::bindings::translate);
  draftline::bindings::bind_files(module);
  draftline::bindings::bind_engine(module);
  draftline::bindings::bind_drafters(module);
  draftline::bindings::bind_cache(module);
}
