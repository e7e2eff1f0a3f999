// The fuzzer's input is the header of a target's GGUF file, and perhaps a drafter's after it.
// Tensor data comes from a pattern, so that every mutation falls on something that is parsed.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/parser.h"

namespace draftline::fuzz {

// One header, or two.
std::vector<std::string_view> split_headers(std::string_view input);

// What is edited between parsing a header and writing it again. Only tensors' descriptions count.
struct Header {
  Metadata::Entries keys;
  std::vector<Tensor> tensors;

  std::string encode() const;
};

// A sparse file in memory that begins with a header. It may claim a terabyte and cost nothing.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view header);
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  const std::string& path() const { return path_; }
  // Throws what the parser does. The result points into this file.
  GgufContents parse() const { return parse_gguf(path_, bytes_); }
  // Writes the tensors' data and ends the file there. False if they are too large for that.
  bool fill();

 private:
  int descriptor_;
  std::string path_;
  std::span<std::byte> bytes_;
};

}  // namespace draftline::fuzz
