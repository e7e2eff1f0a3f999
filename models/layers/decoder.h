// A stack of pre-norm layers around one residual stream. Most targets and drafters are this.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/layers/layer.h"
#include "models/layers/layer_stack.h"

namespace draftline {

int read_block_count(const Metadata& keys, const std::string& prefix);

// The blocks that are layers of the target. The last of a file may instead be for multi-token
// prediction, and their tensors are set aside.
int count_target_layers(Loader& loader, const std::string& prefix);

class Decoder final : public LayerStack {
 public:
  // Reads the hidden size, the context and epsilon from the `<prefix>*` keys, and output_norm.
  Decoder(Loader& loader, const std::string& prefix);

  // The BlockLoader of the layer that add() will load next.
  BlockLoader next_block(Loader& loader) {
    return {loader, prefix_, shape_.layers, epsilon(), shape_};
  }

  // Loads attn_norm, and then a layer as Kind(next_block(), arguments...).
  template <typename Kind, typename... Arguments>
  void add(Loader& loader, const Arguments&... arguments) {
    const BlockLoader block = next_block(loader);
    norms_.insert(norms_.end() - 1, block.norm("attn_norm"));
    layers_.push_back(std::make_unique<Kind>(block, arguments...));
    ++shape_.layers;
  }

  RmsNorm final_norm() const override { return norms_.back(); }
  const Activations& forward(Backend& ops, const Weight& embedding, float embedding_scale,
                             const ForwardBatch& batch, const int32_t* tokens,
                             const AuxHidden* aux_hidden) const override;
  const Activations& select(Backend& ops, const int32_t* rows, int count) const override;
  void cache_context(Backend& ops, const Activations& context,
                     const ForwardBatch& batch) const override;

 private:
  std::string prefix_;
  std::vector<std::unique_ptr<Layer>> layers_;
  std::vector<RmsNorm> norms_;  // before each layer, and after the last

  float* x_;             // [rows][hidden_size], the residual stream
  Activations* normed_;  // [rows][hidden_size]
};

}  // namespace draftline
