#include "gguf/gguf_file.h"

#include <filesystem>
#include <iomanip>
#include <limits>
#include <utility>

#include "gguf/parser.h"

namespace draftline {
namespace {

constexpr int kMaxParts = 65535;

std::string part_suffix(int part, int count) {
  return concat(std::setfill('0'), '-', std::setw(5), part + 1, "-of-", std::setw(5), count,
                ".gguf");
}

}  // namespace

GgufFile::GgufFile(std::string path) : path_(std::move(path)) {
  metadata_ = add_part(path_);
  const int count = metadata_.integer("split.count", 0, kMaxParts, 1);
  if (count > 1) add_later_parts(count);
}

const Tensor* GgufFile::find(std::string_view name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &tensors_[found->second];
}

Metadata GgufFile::add_part(const std::string& path) {
  GgufContents contents = parse_gguf(path, parts_.emplace_back(path).bytes());
  for (Tensor& tensor : contents.tensors) {
    if (!index_.emplace(tensor.name, tensors_.size()).second) {
      fail(Fault::Format, path, ": tensor ", tensor.name, " appears twice");
    }
    tensors_.push_back(std::move(tensor));
  }
  return std::move(contents.metadata);
}

void GgufFile::add_later_parts(int count) {
  const std::string first = part_suffix(0, count);
  if (metadata_.integer("split.no", 0, kMaxParts) != 0 || !path_.ends_with(first)) {
    metadata_.refuse(Fault::Format, "this model is split in ", count,
                     " parts; open the one whose name ends in ", first);
  }
  const std::string stem = path_.substr(0, path_.size() - first.size());
  for (int part = 1; part < count; ++part) {
    const std::string path = stem + part_suffix(part, count);
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
      fail(Fault::MissingFile, path, ": part ", part + 1, " of ", count, " is missing");
    }
    const Metadata keys = add_part(path);
    keys.integer("split.no", part, part);
    keys.integer("split.count", count, count);
  }
  const int total = metadata_.integer("split.tensors.count", 0, std::numeric_limits<int>::max());
  if (std::cmp_not_equal(total, tensors_.size())) {
    metadata_.refuse(Fault::Format, "its parts hold ", tensors_.size(), " tensors, not ", total);
  }
}

}  // namespace draftline
