// The Gated DeltaNet sublayer.
#pragma once

#include "models/layers/layer.h"
#include "ops/recurrent.h"

namespace draftline {

class DeltaMixer {
 public:
  // Reads the ssm.* keys, and declares a recurrence in block.shape.
  explicit DeltaMixer(const Block& block);

  Branch operator()(const Pass& pass, const Activations& in) const;

 private:
  DeltaNet net_;
  int recurrent_layout_;  // its place in the model's shape
  Linear output_;
  Activations* mixed_;  // [rows][net_.value_width()]
};

}  // namespace draftline
