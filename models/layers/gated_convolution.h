// LFM2's token mixer: a gated short convolution.
#pragma once

#include "models/layers/layer.h"
#include "ops/recurrent.h"

namespace draftline {

class GatedConvolution {
 public:
  struct Config {};

  // Declares the log of its inputs in block.shape.
  GatedConvolution(const BlockLoader& block, Config config);

  OutputProjection operator()(const ForwardPass& pass, const Activations& in) const;

 private:
  ShortConvolution convolution_;
  int recurrent_layout_;  // an index into ModelShape::recurrent_layouts
  Linear output_;
  Activations* mixed_;  // [rows][hidden_size]
};

}  // namespace draftline
