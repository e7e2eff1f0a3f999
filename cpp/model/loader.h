// Gives a model its weights: finds each tensor, asks the back end whether it can run it, and puts
// it on the device. Every model is loaded twice. The dry run has only the back end's traits,
// returns null pointers, and finds every fault and the memory needed before a byte is moved.
#pragma once

#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "model/allocator.h"
#include "model/placement.h"
#include "model/tensor_reader.h"

namespace draftline {

inline constexpr int kAnyCount = 1 << 30;  // the bound on a key that has no tighter one

class Loader : public TensorReader, public Allocator {
 public:
  Loader(const GgufFile& file, const BackendTraits& traits, Placement placement = {})
      : TensorReader(file),
        Allocator(file.metadata(), traits, nullptr, nullptr, placement.max_rows),
        placement_(std::move(placement)) {}
  Loader(const GgufFile& file, Backend& backend, Storage& storage, Placement placement = {})
      : TensorReader(file),
        Allocator(file.metadata(), backend.traits(), &backend, &storage, placement.max_rows),
        placement_(std::move(placement)) {}
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  KvType kv_type = KvType::F16;  // of the KV caches that the model declares

  // What a placement could offload, among the weights loaded so far.
  const Offloadable& offloadable() const { return offloadable_; }

  const Weight* matrix(const std::string& name, int inputs, int outputs);
  // A matrix that is never offloaded, since buffers to stream it through would be as large.
  const Weight* lm_head(const std::string& name, int inputs, int outputs);
  // A matrix that only Backend::embed reads.
  const Weight* table(const std::string& name, int inputs, int outputs);
  // `stem`.weight with `stem`.bias, if there is one.
  Linear linear(const std::string& stem, int inputs, int outputs);
  // One Linear for each entry of `outputs`, from a fused tensor such as attn_qkv.
  std::vector<Linear> stacked(const std::string& stem, int inputs, const std::vector<int>& outputs);
  // [experts][outputs][inputs], as one tall matrix for MoeOps.
  const Weight* expert_matrices(const std::string& name, int inputs, int outputs, int experts);
  // Takes a layer's routed experts, from the tensors of those names. If these are offloaded, it
  // gives them their cache.
  void place_experts(Experts& experts, const std::vector<std::string>& names);
  // Cuts a matrix between its columns, for inputs that are not ready at the same time.
  std::vector<const Weight*> side_by_side(const std::string& name, const std::vector<int>& inputs,
                                          int outputs);
  // Some rows of a matrix, which may be in another file.
  const Weight* gather(const Tensor& matrix, std::span<const int32_t> rows);
  // Matrices from take(), one above the other, so that one matmul serves them all.
  const Weight* concatenate(std::span<const Tensor* const> parts);
  const Weight* zeros(int inputs, int outputs);

  RmsNorm norm(const std::string& stem, int size, float epsilon);
  // A tensor of any shape, as fp32.
  const float* vector(const std::string& name, int columns, int rows = 1, int planes = 1);

  // Returns a tensor's mapped pages to the system, once its data is on the device.
  void release(const Tensor& mapped) const;
  // Sets Weight::reread. Null entries are skipped.
  static void mark_reread(std::initializer_list<const Weight*> weights) {
    for (const Weight* each : weights) {
      if (each) each->reread = true;
    }
  }

 private:
  void check_columns(const Tensor& matrix) const;
  const Weight* upload(const Tensor& matrix);
  const Weight* load(const Tensor& matrix);
  const Weight* load_mapped(const Tensor& matrix, std::vector<Offloadable::Matrix>* candidates);
  size_t offloaded_bytes(const Tensor& matrix) const;

  struct OpenCache {
    ExpertCache* cache = nullptr;
    int layers = 0;  // that have joined it so far
  };

  Placement placement_;
  Offloadable offloadable_;
  std::map<std::string, OpenCache> caches_;  // by the kind of their layers
};

}  // namespace draftline
