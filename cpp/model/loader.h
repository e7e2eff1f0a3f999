#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gguf/gguf_file.h"
#include "ops/backend.h"

namespace draftline {

inline constexpr int kAnyCount = 1 << 30;  // the bound on a key that has no tighter one

// Owns a model's device memory. Models hold plain pointers into it.
struct Storage {
  std::vector<std::unique_ptr<Weight>> weights;
  std::vector<std::unique_ptr<Activations>> activations;
  std::vector<Buffer<float>> floats;
  std::vector<Memory> buffers;
};

// The device memory that a model needs, in bytes. A dry run counts it too.
struct Footprint {
  size_t weights = 0;    // matrices
  size_t buffers = 0;    // vectors and activations
  size_t workspace = 0;  // the back end's scratch memory, which models share

  size_t total() const { return weights + buffers + workspace; }
  Footprint& operator+=(const Footprint& other) {
    weights += other.weights, buffers += other.buffers;
    workspace = std::max(workspace, other.workspace);
    return *this;
  }
};

// Hands a model its tensors, checking each one's type and shape. Without a back end it only checks,
// and every pointer it returns is null.
class Loader {
 public:
  Loader(const GgufFile& file, const BackendTraits& traits) : file_(file), traits_(traits) {}
  Loader(const GgufFile& file, Backend& backend, Storage& storage)
      : file_(file), traits_(backend.traits()), backend_(&backend), storage_(&storage) {}

  const Metadata& keys() const { return keys_; }
  bool has(const std::string& name) const { return file_.find(stored_name(name)) != nullptr; }
  const Tensor& find(const std::string& name) const;
  int rows_of(const std::string& name) const;
  int columns_of(const std::string& name, int most) const;

  // These make a file read as if it were written otherwise. An alias needs `stored` to exist.
  void replace_keys(Metadata::Entries entries) { keys_ = {file_.path(), std::move(entries)}; }
  void alias(const std::string& name, const std::string& stored);

  const Weight* matrix(const std::string& name, int inputs, int outputs);
  // `stem`.weight with `stem`.bias, if there is one.
  Linear linear(const std::string& stem, int inputs, int outputs);
  // The same, for matrices stored one above the other in a single tensor.
  std::vector<Linear> stacked(const std::string& stem, int inputs, const std::vector<int>& outputs);
  // Cuts a matrix between its columns, for inputs that are not ready at the same time.
  std::vector<const Weight*> side_by_side(const std::string& name, const std::vector<int>& inputs,
                                          int outputs);
  // A matrix of some rows of one that may be in another file.
  const Weight* gather(const Tensor& matrix, std::span<const int32_t> rows);
  // For matrices that every link of a chain reads. Any may be null.
  static void mark_reread(std::initializer_list<const Weight*> weights) {
    for (const Weight* weight : weights) {
      if (weight) weight->reread = true;
    }
  }
  const Weight* zeros(int inputs, int outputs);
  RmsNorm norm(const std::string& stem, int size, float epsilon);
  std::vector<float> host_vector(const std::string& name, int size);
  // Floats on the device, of any shape.
  const float* vector(const std::string& name, int columns, int rows = 1, int planes = 1);
  // Distinct token ids, from a tensor or from a key.
  std::vector<int32_t> tensor_tokens(const std::string& name, int vocabulary);
  std::vector<int32_t> key_tokens(const std::string& key, int vocabulary) const;

  const float* constants(std::span<const float> values);
  const int32_t* constants(std::span<const int32_t> values);
  float* rows(int width);  // kMaxRows of them
  Activations* activations(int width);
  // The same, for what is spent before the next layer begins: one serves all that ask alike.
  float* shared_rows(const std::string& role, int width);
  Activations* shared_activations(const std::string& role, int width);
  template <typename T>
  T* buffer(size_t count) {
    count_buffer(count, sizeof(T));
    if (!backend_) return nullptr;
    return reinterpret_cast<T*>(
        storage_->buffers.emplace_back(backend_->allocate(count * sizeof(T))).get());
  }

  // For a sublayer that loads in a way of its own.
  const Tensor& take(const std::string& name, int columns, int rows, int planes = 1);
  const Weight* load_mapped(const Tensor& matrix);  // and lets go of the file's pages
  void mark_used(const Tensor& tensor) { taken_.insert(tensor.name); }
  Backend* backend() const { return backend_; }
  void count(const Tensor& matrix);  // towards the footprint, in a dry run too
  const Weight* keep(std::unique_ptr<Weight> weight);

  // Passes over the tensors whose names begin so.
  void skip(const std::string& prefix);
  // A tensor that nobody asked for belongs to maths that we would silently get wrong.
  void refuse_leftovers() const;

  const Footprint& footprint() const { return footprint_; }

 private:
  const std::string& stored_name(const std::string& name) const;
  std::vector<int32_t> checked_tokens(const std::string& origin, std::vector<int64_t> ids,
                                      int vocabulary) const;
  const Weight* load(const Tensor& matrix);
  void count_buffer(size_t values, size_t value_bytes);

  const GgufFile& file_;
  const BackendTraits& traits_;
  Metadata keys_ = file_.metadata();
  std::map<std::string, std::string> aliases_;
  Backend* backend_ = nullptr;
  Storage* storage_ = nullptr;
  std::set<std::string> taken_;
  std::map<std::pair<std::string, int>, float*> shared_rows_;
  std::map<std::pair<std::string, int>, Activations*> shared_activations_;
  Footprint footprint_;
};

}  // namespace draftline
