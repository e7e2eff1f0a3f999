#pragma once

#include <list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "gguf/metadata.h"
#include "platform/mapped_file.h"

namespace draftline {

// A memory-mapped GGUF model: one file, or all the parts of a split one, opened by its first.
class GgufFile {
 public:
  explicit GgufFile(std::string path);

  const std::string& path() const { return path_; }
  const Metadata& metadata() const { return metadata_; }
  const std::vector<Tensor>& tensors() const { return tensors_; }
  const Tensor* find(std::string_view name) const;

 private:
  Metadata add_part(const std::string& path);
  void add_later_parts(int count);

  std::string path_;
  std::list<MappedFile> parts_;
  Metadata metadata_;
  std::vector<Tensor> tensors_;
  std::map<std::string, size_t, std::less<>> index_;
};

}  // namespace draftline
