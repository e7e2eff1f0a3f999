// Looks up a file's tensors and keys for a model, checks types and shapes, and notes what was used.
// It touches no device.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "gguf/gguf_file.h"

namespace draftline {

class TensorReader {
 public:
  explicit TensorReader(const GgufFile& file);

  const Metadata& keys() const { return keys_; }
  bool has(const std::string& name) const { return file_.find(stored_name(name)) != nullptr; }
  // These three refuse the file if it lacks the tensor. They do not count as using it.
  const Tensor& find(const std::string& name) const;
  int rows_of(const std::string& name) const;
  int columns_of(const std::string& name, int most) const;

  // Uses a tensor, which must have this shape and a type that the back ends compute with.
  const Tensor& take(const std::string& name, int columns, int rows, int planes = 1);
  // take() for `<stem>.weight`, with Tensor::scales from `<stem>.scale` if the file has that.
  const Tensor& take_matrix(const std::string& name, int columns, int rows, int planes = 1);
  // Takes `<stem>.scale` for a layer that applies it itself, so that take_matrix() does not.
  std::vector<float> claim_scale(const std::string& stem, int size);
  // Takes a vector, and returns it as fp32.
  std::vector<float> host_vector(const std::string& name, int size);
  void mark_used(const Tensor& tensor) { taken_.insert(tensor.name); }
  // Marks every tensor whose name starts with `prefix` as used.
  void skip(const std::string& prefix);
  // Refuses the file if a tensor is unused: it belongs to arithmetic that the model would leave
  // out.
  void refuse_leftovers() const;

  // For dialects: these make another tool's file read like llama.cpp's. An alias takes effect only
  // if the tensor `stored` exists.
  void replace_keys(Metadata::Entries entries);
  void alias(const std::string& name, const std::string& stored);

 private:
  const std::string& stored_name(const std::string& name) const;

  const GgufFile& file_;
  Metadata keys_;
  std::map<std::string, std::string> aliases_;
  std::set<std::string> taken_, claimed_scales_;
  std::map<std::string, Tensor> scaled_;
};

}  // namespace draftline
