#include "models/drafters/draft_stack.h"

#include "models/layers/decoder.h"
#include "models/targets/deepseek4.h"
#include "models/targets/gemma4.h"
#include "models/targets/llama.h"

namespace draftline {
namespace {

constexpr int kMaxConvolutionTaps = 64;

Convolution load_convolution(const BlockLoader& block, const std::string& sublayer) {
  const int width = block.hidden_size();
  const int taps = block.integer("conv_kernel_size", 1, kMaxConvolutionTaps);
  const int group = block.integer("conv_group_size", 1, width);
  if (width % group != 0) {
    block.keys().refuse(Fault::Format, block.prefix, "conv_group_size is ", group,
                        ", which does not divide the width of ", width);
  }
  const int outputs = 2 * taps * (width / group);
  const std::string stem = block.name(sublayer + "_conv_");
  Loader& loader = block.loader;
  return {loader.matrix(stem + "proj.weight", width, outputs),
          loader.vector(stem + "base", width, taps, 2), taps, group,
          loader.shared_rows("deltas", outputs)};
}

// DFlash2's layer: Qwen3's, with a convolution on either side of each sublayer.
class ConvolvedLayer final : public Layer {
 public:
  ConvolvedLayer(const BlockLoader& block, const AttentionConfig& config, int block_size)
      : block_size_(block_size),
        attention_(block, config),
        ffn_norm_(block.norm("ffn_norm")),
        mlp_(block),
        around_attention_(load_convolution(block, "attn")),
        around_mlp_(load_convolution(block, "ffn")),
        convolved_(block.loader.shared_activations("convolved", block.hidden_size())) {}

  void run(const ForwardPass& pass, const RmsNorm& next) const override {
    add(pass, attention_, around_attention_, ffn_norm_);
    add(pass, mlp_, around_mlp_, next);
  }

  void cache_context(const ForwardPass& pass, const Activations& context) const override {
    attention_.cache_context(pass, context);
  }

 private:
  void add(const ForwardPass& pass, const auto& sublayer, const Convolution& convolution,
           const RmsNorm& next) const {
    DraftOps& ops = pass.ops.drafting();
    ops.convolve_input(pass.normed, convolution, pass.rows(), block_size_, *convolved_);
    const OutputProjection output = sublayer(pass, *convolved_);
    ops.convolve_output(output.in, output.linear, convolution, pass.rows(), block_size_, pass.x);
    pass.ops.rms_norm(pass.x, nullptr, pass.rows(), next, pass.normed);
  }

  int block_size_;
  SelfAttention attention_;
  RmsNorm ffn_norm_;
  Mlp mlp_;
  Convolution around_attention_, around_mlp_;
  Activations* convolved_;  // [rows][hidden_size]
};

// Each layer's config: `common`, with the layer's own mask.
std::vector<AttentionConfig> read_masks(const Metadata& keys, const AttentionConfig& common) {
  std::vector configs(read_block_count(keys, "dflash."), common);
  const auto per_layer = [&](const char* key, bool all) {
    return keys.has(key) ? keys.flags(key, configs.size()) : std::vector(configs.size(), all);
  };
  const int window = keys.integer("dflash.attention.sliding_window", 0, kMaxContext, 0);
  const auto sliding = per_layer("dflash.attention.sliding_window_pattern", window > 0);
  const auto causal =
      per_layer("dflash.attention.causal_pattern", keys.flag("dflash.attention.causal", false));
  for (size_t i = 0; i < configs.size(); ++i) {
    if (sliding[i] && window == 0) {
      keys.refuse(Fault::Format, "layer ", i,
                  " slides, but dflash.attention.sliding_window is unset");
    }
    configs[i].window = sliding[i] ? window : 0;
    configs[i].causal = causal[i];
  }
  return configs;
}

}  // namespace

std::unique_ptr<LayerStack> load_draft_stack(Loader& loader, int convolved_block,
                                             const DraftOptions& options) {
  const Metadata& keys = loader.keys();
  const bool gemma = loader.has("blk.0.post_ffw_norm.weight");
  const std::string activation = gemma ? "gelu_pytorch_tanh" : "silu";
  if (const std::string name = keys.text("dflash.hidden_activation", activation);
      name != activation) {
    keys.refuse(Fault::Unsupported, "the activation '", name, "' is not supported in ",
                gemma ? "Gemma 4" : "Qwen3", " layers");
  }
  const bool deepseek = keys.integer("dflash.hyper_connection.count", 0, kMaxWidth, 0) > 0;
  if ((gemma || deepseek) && convolved_block > 0) {
    keys.refuse(Fault::Unsupported, "DFlash2 with ", gemma ? "Gemma 4" : "DeepSeek-V4",
                " layers is not supported");
  }
  if (deepseek) {
    if (options.yarn_factor) keys.refuse(Fault::Argument, "a DeepSeek-V4 drafter has no YaRN");
    return load_deepseek4_stages(loader);
  }

  Decoder decoder(loader, "dflash.");
  const BlockLoader first = decoder.next_block(loader);
  AttentionConfig common =
      gemma ? load_gemma4_attention(first, false) : load_attention_config(first);
  common.qk_norm = true;
  for (const AttentionConfig& config : read_masks(keys, common)) {
    if (gemma) {
      decoder.add<Gemma4Layer>(loader, config);
    } else if (convolved_block > 0) {
      decoder.add<ConvolvedLayer>(loader, config, convolved_block);
    } else {
      decoder.add<LlamaLayer>(loader, config);
    }
  }
  return std::make_unique<Decoder>(std::move(decoder));
}

}  // namespace draftline
