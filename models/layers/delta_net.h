// The Gated DeltaNet sublayer.
#pragma once

#include "models/layers/layer.h"
#include "ops/recurrent.h"

namespace draftline {

class GatedDeltaNet {
 public:
  struct Config {
    bool grouped = false;  // see DeltaNet
  };

  // Reads the ssm.* keys, and declares its recurrent state in block.shape.
  GatedDeltaNet(const BlockLoader& block, Config config);

  OutputProjection operator()(const ForwardPass& pass, const Activations& in) const;

 private:
  DeltaNet net_;
  int recurrent_layout_;  // an index into ModelShape::recurrent_layouts
  Linear output_;
  Activations* mixed_;  // [rows][net_.value_width()]
};

}  // namespace draftline
