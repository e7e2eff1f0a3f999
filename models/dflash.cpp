#include "models/dflash.h"

#include <algorithm>
#include <utility>

#include "models/decoder.h"

namespace draftline {
namespace {

constexpr int kAnyCount = 1 << 30;
constexpr size_t kMaxTaps = 64;

// Raw residual streams can pass the largest half. The RMS norm after `fc` undoes the scaling
// exactly, given an epsilon scaled to match.
constexpr float kTapScale = 0x1p-4F;

void refuse_variants(const Loader& loader) {
  const Metadata& keys = loader.keys();
  for (const auto& [tensor, kind] :
       {std::pair{"markov_w1.weight", "DSpark"}, {"selector_hidden.weight", "DFlash2"}}) {
    if (loader.has(tensor)) keys.refuse(Fault::Unsupported, kind, " drafters are not supported");
  }
  for (const char* key : {"dflash.attention.kv_lora_rank", "dflash.attention.value_scale",
                          "dflash.hyper_connection.count"}) {
    if (keys.real(key, 0, 0) > 0) keys.refuse(Fault::Unsupported, key, " is not supported");
  }
  if (const std::string name = keys.text("dflash.hidden_activation", "silu"); name != "silu") {
    keys.refuse(Fault::Unsupported, "the activation '", name, "' is not supported");
  }
}

void read_masks(const Metadata& keys, std::vector<Attention>& layers) {
  const auto per_layer = [&](const char* key, bool all) {
    return keys.has(key) ? keys.flags(key, layers.size()) : std::vector(layers.size(), all);
  };
  const int window = keys.integer("dflash.attention.sliding_window", 0, kMaxContext, 0);
  const auto sliding = per_layer("dflash.attention.sliding_window_pattern", window > 0);
  const auto causal =
      per_layer("dflash.attention.causal_pattern", keys.flag("dflash.attention.causal", false));
  for (size_t i = 0; i < layers.size(); ++i) {
    if (sliding[i] && window == 0) {
      keys.refuse(Fault::Format, "layer ", i,
                  " slides, but dflash.attention.sliding_window is unset");
    }
    layers[i].window = sliding[i] ? window : 0;
    layers[i].causal = causal[i];
  }
}

// llama.cpp writes "off" as an absent key or as 0.
float read_scale(const Metadata& keys, const char* key) {
  const double scale = keys.real(key, 0, 0);
  return scale > 0 ? static_cast<float>(scale) : 1;
}

class DFlash final : public Drafter {
 public:
  DFlash(Loader& loader, const Target* target) : decoder_(loader, "dflash.", {.qk_norm = true}) {
    const Metadata& keys = loader.keys();
    const int width = shape().width;
    read_masks(keys, decoder_.shape().cache);
    block_size_ = keys.integer("dflash.block_size", 2, kMaxDrafts + 1, 16);
    mask_token_ = keys.integer("tokenizer.ggml.mask_token_id", 0, kAnyCount);
    embedding_scale_ = read_scale(keys, "dflash.embedding_scale");
    logit_scale_ = read_scale(keys, "dflash.logit_scale");
    softcap_ = static_cast<float>(keys.real("dflash.final_logit_softcapping", 0, 0));

    taps_ = {keys.integers("dflash.target_layers", 0, kAnyCount), kTapScale};
    if (taps_.depths.empty() || taps_.depths.size() > kMaxTaps) {
      keys.refuse(Fault::Format, "dflash.target_layers must list 1 to ", kMaxTaps, " layers");
    }
    if (target) check_fit(keys, target->shape());
    const int tapped = static_cast<int>(taps_.depths.size()) * width;
    fc_ = {loader.matrix("fc.weight", tapped, width)};
    context_norm_ =
        loader.norm("enc.output_norm", width, decoder_.epsilon() * kTapScale * kTapScale);
    taps_.out = loader.activations(tapped);
    fused_ = loader.rows(width);
    context_ = loader.activations(width);

    const auto own_or = [&](const std::string& name, const Weight* shared) {
      if (!loader.has(name)) return shared;
      return loader.matrix(name, width, target ? target->shape().vocabulary : loader.rows_of(name));
    };
    embedding_ = own_or("token_embd.weight", target ? target->embedding() : nullptr);
    head_ = own_or("output.weight", target ? target->head() : nullptr);
  }

  const ModelShape& shape() const override { return decoder_.shape(); }
  const Taps& taps() const override { return taps_; }
  int block_size() const override { return block_size_; }
  int max_drafts() const override { return block_size_ - 1; }
  int32_t mask_token() const override { return mask_token_; }

  void observe(Backend& ops, const Step& step) const override {
    ops.project_residual(*taps_.out, fc_, step.row_count, false, fused_, context_norm_, *context_);
    decoder_.cache_context(ops, *context_, step);
  }

  // The block's keys and values land past the committed rows, where observe() overwrites them.
  void propose(Backend& ops, const DraftPass& pass) const override {
    decoder_.forward(ops, *embedding_, embedding_scale_, pass.step, pass.inputs, nullptr);
    const Activations& states = decoder_.select(ops, pass.select, pass.drafts);
    ops.project_logits(states, *head_, pass.drafts, logit_scale_, softcap_, pass.logits);
    ops.sample(pass.logits, pass.drafts, head_->outputs, pass.draws, pass.tokens);
  }

 private:
  void check_fit(const Metadata& keys, const ModelShape& target) const {
    if (shape().width != target.width) {
      keys.refuse(Fault::Mismatch, "the drafter's width is ", shape().width,
                  ", but the target's is ", target.width);
    }
    if (const int deepest = std::ranges::max(taps_.depths); deepest > target.layers) {
      keys.refuse(Fault::Mismatch, "the drafter reads the stream after ", deepest,
                  " layers, but the target has ", target.layers);
    }
    if (mask_token_ >= target.vocabulary) {
      keys.refuse(Fault::Mismatch, "the drafter's mask token is ", mask_token_,
                  ", but the target has ", target.vocabulary, " tokens");
    }
  }

  Decoder decoder_;
  Taps taps_;
  Linear fc_;
  Norm context_norm_;
  const Weight* embedding_;
  const Weight* head_;
  int block_size_;
  int32_t mask_token_;
  float embedding_scale_;
  float logit_scale_;
  float softcap_;

  float* fused_;          // [rows][width], the taps after fc
  Activations* context_;  // the same, normalized
};

}  // namespace

std::unique_ptr<Drafter> load_dflash(Loader& loader, const Target* target) {
  refuse_variants(loader);
  return std::make_unique<DFlash>(loader, target);
}

}  // namespace draftline
