// What the engine knows of a target, the model whose tokens are generated.
#pragma once

#include <cstdint>
#include <vector>

#include "cache/layout.h"
#include "gguf/metadata.h"
#include "ops/backend.h"

namespace draftline {

inline constexpr int kMaxContext = 1 << 24;  // positions must be exact as floats

// The auxiliary hidden states that a draft model reads: copies of the residual stream at some
// depths, which the target's forward pass writes side by side.
struct AuxHidden {
  std::vector<int> depths;  // 0 is the embedding, n the residual stream after n layers
  float scale = 1;
  Activations* out = nullptr;  // [rows][depths * hidden_size]
  std::vector<float*> floats;  // instead of `out`: [rows][hidden_size] for each depth, unscaled
  // For an MTP head: receives the input of the final norm, [rows][hidden_size].
  float* final_state = nullptr;

  // Stores `x` wherever this depth is wanted as floats.
  void store_floats(Device& device, int depth, const float* x, size_t count) const {
    for (size_t i = 0; i < floats.size(); ++i) {
      if (depths[i] == depth) device.copy(floats[i], x, count * sizeof(float));
    }
  }
};

struct ModelShape : StateLayout {
  int layers = 0;
  int hidden_size = 0;
  int vocabulary = 0;  // 0 for a draft model, which uses its target's
  int context = 0;
};

class Target {
 public:
  virtual ~Target() = default;
  virtual const ModelShape& shape() const = 0;
  virtual const Weight* embedding() const = 0;
  virtual const Weight* head() const = 0;
  virtual RmsNorm final_norm() const = 0;
  // The LM head as stored, for a draft model that takes some of its rows. Valid while the file is
  // open.
  virtual const Tensor& stored_head() const = 0;
  // For a draft model whose file leaves its sizes to the target's. Valid while the Loader lasts.
  virtual const Metadata& stored_keys() const = 0;

  // Runs a batch and writes its rows to their caches. `aux_hidden` and `logits` may be null.
  virtual void forward(Backend& ops, const ForwardBatch& batch, const int32_t* tokens,
                       const AuxHidden* aux_hidden, float* logits) const = 0;
};

}  // namespace draftline
