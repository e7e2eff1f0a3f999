// The layers between the embedding and the LM head, of a target or of a block drafter.
#pragma once

#include "model/loader.h"
#include "model/target.h"

namespace draftline {

class LayerStack {
 public:
  virtual ~LayerStack() = default;

  ModelShape& shape() { return shape_; }
  const ModelShape& shape() const { return shape_; }
  virtual RmsNorm final_norm() const = 0;
  float epsilon() const { return final_norm().epsilon; }

  // Returns the final, normalized states of all rows.
  virtual const Activations& forward(Backend& ops, const Weight& embedding, float embedding_scale,
                                     const ForwardBatch& batch, const int32_t* tokens,
                                     const AuxHidden* aux_hidden) const = 0;
  // Returns the final, normalized states of chosen rows of the last pass.
  virtual const Activations& select(Backend& ops, const int32_t* rows, int count) const = 0;
  // If a confidence head is to read those rows before their norm: where select() leaves them.
  virtual const Activations* unnormed() const { return nullptr; }

  // Gives every layer keys and values made from `context`, without running the stack.
  virtual void cache_context(Backend& ops, const Activations& context,
                             const ForwardBatch& batch) const = 0;

 protected:
  ModelShape shape_;
};

}  // namespace draftline
