// The pre-norm transformer stack that Llama, Qwen and the block drafters share.
#pragma once

#include <string>
#include <vector>

#include "models/model.h"

namespace draftline {

class Decoder {
 public:
  struct Style {
    bool adjacent_rope = false;
    bool qk_norm = false;
    int convolved_block = 0;  // if set, sublayers are convolved along blocks of this many rows
  };

  // Reads the `<prefix>*` keys, the `blk.*` tensors and output_norm.
  Decoder(Loader& loader, const std::string& prefix, Style style);

  // Every layer starts out causal and unbounded; the model may change that in shape().cache.
  ModelShape& shape() { return shape_; }
  const ModelShape& shape() const { return shape_; }
  float epsilon() const { return output_norm_.epsilon; }

  // Returns the final, normalized states of all rows.
  const Activations& forward(Backend& ops, const Weight& embedding, float embedding_scale,
                             const Step& step, const int32_t* tokens, const Taps* taps) const;
  // The same for chosen rows of the last pass.
  const Activations& select(Backend& ops, const int32_t* rows, int count) const;

  // Gives every layer keys and values made from `context`, without running the stack.
  void cache_context(Backend& ops, const Activations& context, const Step& step) const;

 private:
  struct Layer {
    Norm attention_norm;
    QkvProjection qkv;
    Linear output;
    Norm ffn_norm;
    Linear gate, up, down;
    Convolution attention_convolution, ffn_convolution;
  };

  Layer load_layer(Loader& loader, const Attention& attention, int ffn_width, Style style) const;
  void load_convolutions(Loader& loader, const std::string& prefix);
  const Activations& enter(Backend& ops, const Convolution& convolution, int rows) const;
  void leave(Backend& ops, const Activations& in, const Linear& linear,
             const Convolution& convolution, int rows, const Norm& next_norm) const;
  void tap(Backend& ops, const Taps* taps, int depth, int rows) const;

  ModelShape shape_;
  float attention_scale_;
  int convolved_block_;
  Rope rope_;
  Norm output_norm_;
  std::vector<Layer> layers_;

  float* x_;                          // [rows][width], the residual stream
  float* q_;                          // [rows][heads * head_size]
  Activations* normed_;               // [rows][width]
  Activations* attended_;             // [rows][heads * head_size]
  Activations* hidden_;               // [rows][ffn_width]
  Activations* convolved_ = nullptr;  // [rows][width]
};

}  // namespace draftline
