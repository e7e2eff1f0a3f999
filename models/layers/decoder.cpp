#include "models/layers/decoder.h"

namespace draftline {
namespace {

std::vector<Tap> taps_at(int depth, const Taps* taps, int width) {
  std::vector<Tap> found;
  for (int i = 0; taps && i < std::ssize(taps->depths); ++i) {
    if (taps->depths[i] == depth) found.push_back({taps->out, i * width, taps->scale});
  }
  return found;
}

void make_taps(const Pass& pass) {
  for (const Tap& tap : *pass.taps) {
    pass.ops.tap(pass.x, pass.rows(), pass.shape.width, tap.scale, *tap.out, tap.column);
  }
}

}  // namespace

int read_block_count(const Metadata& keys, const std::string& prefix) {
  return keys.integer(prefix + "block_count", 1, kMaxLayers);
}

Decoder::Decoder(Loader& loader, const std::string& prefix) : prefix_(prefix) {
  const Metadata& keys = loader.keys();
  shape_.width = keys.integer(prefix + "embedding_length", 1, kMaxWidth);
  shape_.context = keys.integer(prefix + "context_length", 1, kMaxContext);
  const double epsilon = keys.real(prefix + "attention.layer_norm_rms_epsilon", 0);
  norms_ = {loader.norm("output_norm", shape_.width, static_cast<float>(epsilon))};
  x_ = loader.rows(shape_.width);
  normed_ = loader.activations(shape_.width);
}

const Activations& Decoder::forward(Backend& ops, const Weight& embedding, float embedding_scale,
                                    const Step& step, const int32_t* tokens,
                                    const Taps* taps) const {
  std::vector<Tap> due = taps_at(0, taps, shape_.width);
  const Pass pass{ops, step, shape_, tokens, x_, *normed_, &due};
  ops.embed(embedding, tokens, pass.rows(), embedding_scale, x_);
  make_taps(pass);
  ops.normalize(x_, nullptr, pass.rows(), norms_.front(), *normed_);
  for (int i = 0; i < shape_.layers; ++i) {
    due = taps_at(i + 1, taps, shape_.width);
    layers_[i]->run(pass, norms_[i + 1]);
    make_taps(pass);
  }
  return *normed_;
}

const Activations& Decoder::select(Backend& ops, const int32_t* rows, int count) const {
  ops.normalize(x_, rows, count, norms_.back(), *normed_);
  return *normed_;
}

void Decoder::cache_context(Backend& ops, const Activations& context, const Step& step) const {
  const Pass pass{ops, step, shape_, nullptr, x_, *normed_};
  for (const auto& layer : layers_) layer->cache_context(pass, context);
}

}  // namespace draftline
