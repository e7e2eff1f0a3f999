// What every layer is given: a Block when it is loaded, and a Pass when it runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/loader.h"
#include "model/target.h"
#include "ops/gemma.h"

namespace draftline {

inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxHeads = 512;

// Raw residual streams can pass the largest half, so they enter products scaled down by this.
inline constexpr float kResidualScale = 0x1p-4F;

// One layer's part of a file. Tensors are named without "blk.<index>.", and keys without `prefix`.
struct Block {
  Loader& loader;
  std::string prefix;  // "qwen3."
  int index;
  float epsilon;
  ModelShape& shape;  // where the layer declares its state

  const Metadata& keys() const { return loader.keys(); }
  int hidden_size() const { return shape.hidden_size; }
  std::string name(const std::string& tensor) const { return concat("blk.", index, ".", tensor); }
  bool has(const std::string& tensor) const { return loader.has(name(tensor)); }

  // The key's value, or this layer's entry if it is an array.
  int integer(const std::string& key, int low, int high, std::optional<int> fallback = {}) const;
  RmsNorm norm(const std::string& stem) const { return norm(stem, hidden_size()); }
  RmsNorm norm(const std::string& stem, int size) const {
    return loader.norm(name(stem), size, epsilon);
  }
  Linear linear(const std::string& stem, int inputs, int outputs) const {
    return loader.linear(name(stem), inputs, outputs);
  }
};

// A sublayer's result, short of its last product. That is left for the op that joins it to the
// residual stream.
struct Branch {
  const Activations& in;
  const Linear& linear;
};

// A step on its way through the layers.
struct Pass {
  Backend& ops;
  const ForwardBatch& batch;
  const ModelShape& shape;
  const int32_t* tokens;
  float* x;             // [rows][width], the residual stream
  Activations& normed;  // the stream under the norm of the sublayer that comes next
  std::vector<AuxHiddenSlot>* aux_hidden =
      nullptr;  // still to be made of the stream that this layer leaves

  int rows() const { return batch.row_count; }

  // x += branch, then normed = next(x)
  void add(const Branch& branch, const RmsNorm& next) const {
    ops.project_residual(branch.in, branch.linear, rows(), true, x, next, normed);
  }
  void add(const Branch& branch, const SandwichNorm& sandwich, const RmsNorm& next) const {
    ops.gemma().project_sandwich(branch.in, branch.linear, rows(), sandwich, x, next, normed);
  }
  // As add, for a layer's last branch. It makes one of the taps on the way.
  void add_last(const Branch& branch, const RmsNorm& next) const {
    if (!aux_hidden || aux_hidden->empty()) return add(branch, next);
    ops.project_residual_aux(branch.in, branch.linear, rows(), x, next, normed, aux_hidden->back());
    aux_hidden->pop_back();
  }
};

class Layer {
 public:
  virtual ~Layer() = default;

  // Finds pass.normed under the layer's attn_norm, and leaves it under `next`.
  virtual void run(const Pass& pass, const RmsNorm& next) const = 0;

  // In a block drafter: caches keys and values made from `context`, and nothing else.
  virtual void cache_context(const Pass& /*pass*/, const Activations& /*context*/) const {}
};

}  // namespace draftline
