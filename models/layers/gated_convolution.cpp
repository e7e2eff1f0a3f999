#include "models/layers/gated_convolution.h"

namespace draftline {

GatedConvolution::GatedConvolution(const BlockLoader& block, Config /*config*/)
    : convolution_{.width = block.hidden_size()} {
  Loader& loader = block.loader;
  const int width = block.hidden_size(), taps = block.integer("shortconv.l_cache", 1, kMaxWidth);
  if (taps != ShortConvolution::kTaps) {
    block.keys().refuse(Fault::Unsupported, block.prefix, "shortconv.l_cache is ", taps, "; only ",
                        ShortConvolution::kTaps, " is supported");
  }
  block.require(loader.traits().short_convolution(convolution_), "convolution");
  convolution_.projection = block.linear("shortconv.in_proj", width, 3 * width);
  convolution_.kernel = loader.vector(block.name("shortconv.conv.weight"), taps, width);
  output_ = block.linear("shortconv.out_proj", width, width);
  mixed_ = loader.shared_activations("attended", width);
  // There is no state besides the log, so there is nothing to replay.
  recurrent_layout_ = block.shape.declare(convolution_.recurrent_layout(), [](auto&&...) {});
}

OutputProjection GatedConvolution::operator()(const ForwardPass& pass,
                                              const Activations& in) const {
  pass.ops.recurrent().short_convolution(
      in, convolution_, pass.shape.recurrent_layouts[recurrent_layout_], pass.batch, *mixed_);
  return {*mixed_, output_};
}

}  // namespace draftline
