// Allocates a model's device memory and counts it. In a dry run there is no back end: the same
// calls only count, and return null.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gguf/metadata.h"
#include "ops/backend.h"
#include "ops/offload.h"

namespace draftline {

// Owns a model's device memory. Models hold plain pointers into it.
struct Storage {
  std::vector<std::unique_ptr<Weight>> weights;
  std::vector<std::unique_ptr<Activations>> activations;
  std::vector<Memory> buffers;
  std::vector<std::unique_ptr<ExpertCache>> expert_caches;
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

class Allocator {
 public:
  // `keys` names the file in errors. `backend` and `storage` are both null in a dry run.
  Allocator(const Metadata& keys, const BackendTraits& traits, Backend* backend, Storage* storage,
            int max_rows)
      : file_keys_(keys),
        traits_(traits),
        backend_(backend),
        storage_(storage),
        max_rows_(max_rows) {}

  bool is_dry_run() const { return backend_ == nullptr; }
  const BackendTraits& traits() const { return traits_; }
  const Footprint& footprint() const { return footprint_; }
  int max_rows() const { return max_rows_; }  // in one pass

  // Takes an answer of traits(): refuses the file, naming `what`, or else counts the workspace.
  void require(const Support& support, const std::string& what);

  // A weight of `bytes`, which load(backend) makes.
  template <typename Load>
  const Weight* weight(size_t bytes, const Load& load) {
    footprint_.weights += bytes;
    return backend_ ? storage_->weights.emplace_back(load(*backend_)).get() : nullptr;
  }

  // An expert cache of `bytes`. See OffloadOps.
  ExpertCache* expert_cache(size_t bytes, const Experts& like, int layers, int slots);

  template <typename T>
  T* buffer(size_t count) {
    return reinterpret_cast<T*>(allocate(count, sizeof(T)));
  }
  template <typename T>
  const T* constants(const std::vector<T>& values) {
    T* device = buffer<T>(values.size());
    if (device) backend_->upload(device, values.data(), values.size() * sizeof(T));
    return device;
  }

  // [max_rows()][width]
  float* rows(int width) { return buffer<float>(static_cast<size_t>(max_rows_) * width); }
  Activations* activations(int width);
  // For values that no later layer reads: all callers with one role and width get one buffer.
  float* shared_rows(const std::string& role, int width);
  Activations* shared_activations(const std::string& role, int width);

 private:
  void check_size(size_t values) const;
  std::byte* allocate(size_t values, size_t value_bytes);

  const Metadata& file_keys_;
  const BackendTraits& traits_;
  Backend* backend_;
  Storage* storage_;
  int max_rows_;
  std::map<std::pair<std::string, int>, float*> shared_rows_;
  std::map<std::pair<std::string, int>, Activations*> shared_activations_;
  Footprint footprint_;
};

}  // namespace draftline
