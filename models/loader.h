#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "gguf/gguf_file.h"
#include "ops/backend.h"

namespace draftline {

// Owns a model's device memory. Models hold plain pointers into it.
struct Storage {
  std::vector<std::unique_ptr<Weight>> weights;
  std::vector<std::unique_ptr<Activations>> activations;
  std::vector<Buffer<float>> floats;
};

// Hands a model its tensors, checking each one's type and shape. Without a back end it only checks,
// and every pointer it returns is null.
class Loader {
 public:
  explicit Loader(const GgufFile& file) : file_(file) {}
  Loader(const GgufFile& file, Backend& backend, Storage& storage)
      : file_(file), backend_(&backend), storage_(&storage) {}

  const Metadata& keys() const { return file_.metadata(); }
  bool has(const std::string& name) const { return file_.find(name) != nullptr; }
  int rows_of(const std::string& name) const;

  const Weight* matrix(const std::string& name, int inputs, int outputs);
  // `stem`.weight with `stem`.bias, if there is one.
  Linear linear(const std::string& stem, int inputs, int outputs);
  // The same, for matrices stored one above the other in a single tensor.
  std::vector<Linear> stacked(const std::string& stem, int inputs, const std::vector<int>& outputs);
  Norm norm(const std::string& stem, int size, float epsilon);
  std::vector<float> host_vector(const std::string& name, int size);

  const float* constants(std::span<const float> values);
  float* rows(int width);  // kMaxRows of them
  Activations* activations(int width);

  // A tensor that nobody asked for belongs to maths that we would silently get wrong.
  void refuse_leftovers() const;

 private:
  const Tensor& find(const std::string& name) const;
  const Tensor& take(const std::string& name, int columns, int rows);
  const Weight* load(const Tensor& matrix);

  const GgufFile& file_;
  Backend* backend_ = nullptr;
  Storage* storage_ = nullptr;
  std::set<std::string> taken_;
};

}  // namespace draftline
