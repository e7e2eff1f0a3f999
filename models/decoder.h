// A stack of pre-norm layers around one residual stream. Targets and block drafters are both this.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/layer.h"

namespace draftline {

int read_block_count(const Metadata& keys, const std::string& prefix);

class Decoder {
 public:
  // Reads the width, the context and epsilon from the `<prefix>*` keys, and output_norm.
  Decoder(Loader& loader, const std::string& prefix);

  // That of the layer to be added next.
  Block next_block(Loader& loader) { return {loader, prefix_, shape_.layers, epsilon(), shape_}; }

  // Loads attn_norm, and then a layer as Kind(next_block(), arguments...).
  template <typename Kind, typename... Arguments>
  void add(Loader& loader, const Arguments&... arguments) {
    const Block block = next_block(loader);
    norms_.insert(norms_.end() - 1, block.norm("attn_norm"));
    layers_.push_back(std::make_unique<Kind>(block, arguments...));
    ++shape_.layers;
  }

  ModelShape& shape() { return shape_; }
  const ModelShape& shape() const { return shape_; }
  float epsilon() const { return norms_.back().epsilon; }

  // Returns the final, normalized states of all rows.
  const Activations& forward(Backend& ops, const Weight& embedding, float embedding_scale,
                             const Step& step, const int32_t* tokens, const Taps* taps) const;
  // The same for chosen rows of the last pass.
  const Activations& select(Backend& ops, const int32_t* rows, int count) const;

  // Gives every layer keys and values made from `context`, without running the stack.
  void cache_context(Backend& ops, const Activations& context, const Step& step) const;

 private:
  std::string prefix_;
  ModelShape shape_;
  std::vector<std::unique_ptr<Layer>> layers_;
  std::vector<Norm> norms_;  // before each layer, and after the last

  float* x_;             // [rows][width], the residual stream
  Activations* normed_;  // [rows][width]
};

}  // namespace draftline
