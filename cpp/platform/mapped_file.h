#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace draftline {

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

  // Takes the whole pages of a mapped range out of resident memory. They stay readable.
  static void release(std::span<const std::byte> range);

 private:
  std::span<const std::byte> bytes_;
};

}  // namespace draftline
