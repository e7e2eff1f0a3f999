// The parts of the extension module draftline._core, and the conversions that they share.
#pragma once

#include <pybind11/pybind11.h>

#include <filesystem>
#include <memory>
#include <string_view>
#include <variant>

#include "gguf/gguf_file.h"

namespace draftline::bindings {

void bind_files(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_drafters(pybind11::module_& module);
void bind_cache(pybind11::module_& module);  // after bind_engine

// A GGUF file argument: an open file, or the path of one.
using FileOrPath = std::variant<std::shared_ptr<GgufFile>, std::filesystem::path>;

inline std::shared_ptr<GgufFile> open_file(const FileOrPath& file) {
  if (const auto* path = std::get_if<std::filesystem::path>(&file)) {
    return std::make_shared<GgufFile>(path->string());
  }
  if (!std::get<0>(file)) throw pybind11::type_error("a GGUF file or its path is needed, not None");
  return std::get<0>(file);
}

// Bytes from a file as a str. What is not UTF-8 is kept or shown as `errors` says.
inline pybind11::str to_str(std::string_view bytes, const char* errors = "surrogateescape") {
  PyObject* text =
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), errors);
  if (!text) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::str>(text);
}

}  // namespace draftline::bindings
