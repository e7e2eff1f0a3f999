// What every layer is given: a BlockLoader when it is loaded, and a ForwardPass when it runs.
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

// A residual stream that enters a matmul without a norm is scaled by this, to keep it well inside
// fp16's range.
inline constexpr float kResidualScale = 0x1p-4F;

// Loads one transformer block. It takes tensor names without "blk.<index>.", and keys without
// `prefix`.
struct BlockLoader {
  Loader& loader;
  std::string prefix;  // "qwen3."
  int index;
  float epsilon;
  ModelShape& shape;  // where the layer declares its state

  const Metadata& keys() const { return loader.keys(); }
  int hidden_size() const { return shape.hidden_size; }
  std::string name(const std::string& tensor) const { return concat("blk.", index, ".", tensor); }
  bool has(const std::string& tensor) const { return loader.has(name(tensor)); }

  // Takes an answer of the back end's traits about this layer's `part`.
  void require(const Support& support, const char* part) const {
    loader.require(support, concat("layer ", index, "'s ", part));
  }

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

// A sublayer's output projection, not yet run: the op that adds it to the residual stream fuses it.
struct OutputProjection {
  const Activations& in;
  const Linear& linear;
};

// A batch on its way through the layers.
struct ForwardPass {
  Backend& ops;
  const ForwardBatch& batch;
  const ModelShape& shape;
  const int32_t* tokens;
  float* x;             // [rows][hidden_size], the residual stream
  Activations& normed;  // RMSNorm(x), under the weights of the sublayer that comes next
  // The auxiliary hidden states that are still to be copied from this layer's output.
  std::vector<AuxHiddenSlot>* aux_hidden = nullptr;

  int rows() const { return batch.row_count; }
  size_t values() const { return static_cast<size_t>(rows()) * shape.hidden_size; }  // in x

  // x += output, then normed = next(x)
  void add(const OutputProjection& output, const RmsNorm& next) const {
    ops.project_residual(output.in, output.linear, rows(), true, x, next, normed);
  }
  void add(const OutputProjection& output, const SandwichNorm& sandwich,
           const RmsNorm& next) const {
    ops.gemma().project_sandwich(output.in, output.linear, rows(), sandwich, x, next, normed);
  }
  // add() for a layer's last sublayer, fused with the copy of one auxiliary hidden state.
  void add_last(const OutputProjection& output, const RmsNorm& next) const {
    if (!aux_hidden || aux_hidden->empty()) return add(output, next);
    ops.project_residual_aux(output.in, output.linear, rows(), x, next, normed, aux_hidden->back());
    aux_hidden->pop_back();
  }
};

class Layer {
 public:
  virtual ~Layer() = default;

  // On entry pass.normed = RMSNorm(x, attn_norm). On return it must be RMSNorm(x, next).
  virtual void run(const ForwardPass& pass, const RmsNorm& next) const = 0;

  // In a block drafter: caches keys and values made from `context`, and nothing else.
  virtual void cache_context(const ForwardPass& /*pass*/, const Activations& /*context*/) const {}
};

}  // namespace draftline
