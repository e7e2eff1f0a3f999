#include "models/layers/per_layer_embedding.h"

#include <cmath>
#include <numbers>

namespace draftline {

// A vector is the sum of two parts over sqrt(2). That factor goes into the norm's weights and into
// the table's scale.
PerLayerEmbeddings::PerLayerEmbeddings(const BlockLoader& block, int layers, int size)
    : size_(size), stride_(layers * size) {
  Loader& loader = block.loader;
  loader.require(loader.traits().per_layer_embedding(size), "its per-layer embeddings");
  table_ =
      loader.table("per_layer_token_embd.weight", stride_, loader.rows_of("token_embd.weight"));
  projection_ = loader.matrix("per_layer_model_proj.weight", block.hidden_size(), stride_);
  std::vector<float> weights = loader.host_vector("per_layer_proj_norm.weight", size);
  for (float& weight : weights) weight /= std::numbers::sqrt2_v<float>;
  norm_ = {loader.constants(weights), block.epsilon};
  stream_ = loader.shared_activations("stream", block.hidden_size());
  projected_ = loader.rows(stride_);
  embedded_ = loader.rows(stride_);
}

PerLayerEmbedding PerLayerEmbeddings::of(int layer) const {
  return {projected_ + layer * size_, norm_, embedded_ + layer * size_, stride_};
}

void PerLayerEmbeddings::prepare(const ForwardPass& pass) const {
  const int width = pass.shape.hidden_size;
  pass.ops.embed(*table_, pass.tokens, pass.rows(), std::sqrt(static_cast<float>(size_) / 2),
                 embedded_);
  pass.ops.store_activations(pass.x, pass.rows(), width, 1 / std::sqrt(static_cast<float>(width)),
                             *stream_, 0);
  pass.ops.project_logits(*stream_, *projection_, pass.rows(), 1, 0, projected_);
}

PerLayerGate::PerLayerGate(const BlockLoader& block, const PerLayerEmbeddings& inputs)
    : inputs_(inputs),
      layer_(block.index),
      gate_(block.loader.matrix(block.name("inp_gate.weight"), block.hidden_size(), inputs.size())),
      projection_(block.linear("proj", inputs.size(), block.hidden_size())),
      stream_(block.loader.shared_activations("stream", block.hidden_size())),
      gated_(block.loader.shared_activations("layer input", inputs.size())) {}

void PerLayerGate::prepare(const ForwardPass& pass) const {
  if (layer_ == 0) inputs_.prepare(pass);
}

OutputProjection PerLayerGate::operator()(const ForwardPass& pass) const {
  pass.ops.store_activations(pass.x, pass.rows(), pass.shape.hidden_size, kResidualScale, *stream_,
                             0);
  pass.ops.gemma().gate_per_layer_embedding(*stream_, *gate_, 1 / kResidualScale,
                                            inputs_.of(layer_), pass.rows(), *gated_);
  return {*gated_, projection_};
}

}  // namespace draftline
