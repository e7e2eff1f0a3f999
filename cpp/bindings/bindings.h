#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

namespace draftline::bindings {

void bind_files(pybind11::module_& module);
void bind_engine(pybind11::module_& module);

// Bytes from a file as a str. What is not UTF-8 is kept or shown as `errors` says.
inline pybind11::str to_str(std::string_view bytes, const char* errors = "surrogateescape") {
  PyObject* text =
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), errors);
  if (!text) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::str>(text);
}

}  // namespace draftline::bindings
