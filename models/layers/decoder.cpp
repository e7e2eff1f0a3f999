#include "models/layers/decoder.h"

#include "models/layers/rope.h"

namespace draftline {
namespace {

std::vector<AuxHiddenSlot> aux_slots_at(int depth, const AuxHidden* aux_hidden, int width) {
  std::vector<AuxHiddenSlot> found;
  for (int i = 0; aux_hidden && aux_hidden->out && i < std::ssize(aux_hidden->depths); ++i) {
    if (aux_hidden->depths[i] == depth)
      found.push_back({aux_hidden->out, i * width, aux_hidden->scale});
  }
  return found;
}

void store_aux_hidden(const ForwardPass& pass, int depth, const AuxHidden* aux_hidden) {
  if (aux_hidden) aux_hidden->store_floats(pass.ops, depth, pass.x, pass.values());
  for (const AuxHiddenSlot& slot : *pass.aux_hidden) {
    pass.ops.store_activations(pass.x, pass.rows(), pass.shape.hidden_size, slot.scale, *slot.out,
                               slot.column);
  }
}

}  // namespace

int read_block_count(const Metadata& keys, const std::string& prefix) {
  return keys.integer(prefix + "block_count", 1, kMaxLayers);
}

int count_target_layers(Loader& loader, const std::string& prefix) {
  const Metadata& keys = loader.keys();
  const int blocks = read_block_count(keys, prefix);
  const int layers = blocks - keys.integer(prefix + "nextn_predict_layers", 0, blocks - 1, 0);
  if (layers < blocks && !loader.has("blk.0.attn_norm.weight")) {
    keys.refuse(Fault::Unsupported, "it holds a multi-token prediction block without its model");
  }
  for (int i = layers; i < blocks; ++i) loader.skip(concat("blk.", i, "."));
  return layers;
}

Decoder::Decoder(Loader& loader, const std::string& prefix) : prefix_(prefix) {
  const Metadata& keys = loader.keys();
  shape_.hidden_size = keys.integer(prefix + "embedding_length", 1, kMaxWidth);
  shape_.context = read_context_length(keys, prefix);
  shape_.max_rows = loader.max_rows();
  const double epsilon = keys.real(prefix + "attention.layer_norm_rms_epsilon", 0);
  norms_ = {loader.norm("output_norm", shape_.hidden_size, static_cast<float>(epsilon))};
  x_ = loader.rows(shape_.hidden_size);
  normed_ = loader.activations(shape_.hidden_size);
}

const Activations& Decoder::forward(Backend& ops, const Weight& embedding, float embedding_scale,
                                    const ForwardBatch& batch, const int32_t* tokens,
                                    const AuxHidden* aux_hidden) const {
  std::vector<AuxHiddenSlot> due = aux_slots_at(0, aux_hidden, shape_.hidden_size);
  const ForwardPass pass{ops, batch, shape_, tokens, x_, *normed_, &due};
  ops.embed(embedding, tokens, pass.rows(), embedding_scale, x_);
  store_aux_hidden(pass, 0, aux_hidden);
  ops.rms_norm(x_, nullptr, pass.rows(), norms_.front(), *normed_);
  for (int i = 0; i < shape_.layers; ++i) {
    due = aux_slots_at(i + 1, aux_hidden, shape_.hidden_size);
    layers_[i]->run(pass, norms_[i + 1]);
    store_aux_hidden(pass, i + 1, aux_hidden);
  }
  if (aux_hidden && aux_hidden->final_state) {
    ops.copy(aux_hidden->final_state, x_, pass.values() * sizeof(float));
  }
  return *normed_;
}

const Activations& Decoder::select(Backend& ops, const int32_t* rows, int count) const {
  ops.rms_norm(x_, rows, count, norms_.back(), *normed_);
  return *normed_;
}

void Decoder::cache_context(Backend& ops, const Activations& context,
                            const ForwardBatch& batch) const {
  const ForwardPass pass{ops, batch, shape_, nullptr, x_, *normed_};
  for (const auto& layer : layers_) layer->cache_context(pass, context);
}

}  // namespace draftline
