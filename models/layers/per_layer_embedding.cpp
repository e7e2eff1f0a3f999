#include "models/layers/per_layer_embedding.h"

#include <cmath>
#include <numbers>

namespace draftline {

// A vector is the sum of two parts over sqrt(2). That factor goes into the norm's weights and into
// the table's scale.
LayerInputs::LayerInputs(const Block& block, int layers, int size)
    : size_(size), stride_(layers * size) {
  Loader& loader = block.loader;
  table_ =
      loader.matrix("per_layer_token_embd.weight", stride_, loader.rows_of("token_embd.weight"));
  projection_ = loader.matrix("per_layer_model_proj.weight", block.width(), stride_);
  std::vector<float> weights = loader.host_vector("per_layer_proj_norm.weight", size);
  for (float& weight : weights) weight /= std::numbers::sqrt2_v<float>;
  norm_ = {loader.constants(weights), block.epsilon};
  stream_ = loader.shared_activations("stream", block.width());
  projected_ = loader.rows(stride_);
  embedded_ = loader.rows(stride_);
}

LayerInput LayerInputs::of(int layer) const {
  return {projected_ + layer * size_, norm_, embedded_ + layer * size_, stride_};
}

void LayerInputs::prepare(const Pass& pass) const {
  const int width = pass.shape.width;
  pass.ops.embed(*table_, pass.tokens, pass.rows(), std::sqrt(static_cast<float>(size_) / 2),
                 embedded_);
  pass.ops.tap(pass.x, pass.rows(), width, 1 / std::sqrt(static_cast<float>(width)), *stream_, 0);
  pass.ops.project_logits(*stream_, *projection_, pass.rows(), 1, 0, projected_);
}

LayerInputGate::LayerInputGate(const Block& block, const LayerInputs& inputs)
    : inputs_(inputs),
      layer_(block.index),
      gate_(block.loader.matrix(block.name("inp_gate.weight"), block.width(), inputs.size())),
      projection_(block.linear("proj", inputs.size(), block.width())),
      stream_(block.loader.shared_activations("stream", block.width())),
      gated_(block.loader.shared_activations("layer input", inputs.size())) {}

void LayerInputGate::prepare(const Pass& pass) const {
  if (layer_ == 0) inputs_.prepare(pass);
}

Branch LayerInputGate::operator()(const Pass& pass) const {
  pass.ops.tap(pass.x, pass.rows(), pass.shape.width, kTapScale, *stream_, 0);
  pass.ops.gate_layer_input(*stream_, *gate_, 1 / kTapScale, inputs_.of(layer_), pass.rows(),
                            *gated_);
  return {*gated_, projection_};
}

}  // namespace draftline
