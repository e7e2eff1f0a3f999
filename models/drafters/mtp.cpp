// Loads and runs the multi-token prediction heads of Qwen3.5 and Gemma 4.
#include "models/drafters/mtp.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "models/drafters/draft_head.h"
#include "models/layers/decoder.h"
#include "models/layers/rope.h"
#include "models/targets/gemma4.h"
#include "models/targets/qwen35.h"

namespace draftline {
namespace {

constexpr int kLargeVocabulary = 1 << 17;  // from here on, the LM head is most of a draft's cost

// BPE numbers tokens from the most frequent on, so the first two fifths of Qwen3.5's cover English
// and code. Control tokens and added ones, such as the end of a turn, come last but are needed too.
std::vector<int32_t> common_tokens(const Target& target) {
  constexpr int kControl = 3, kUserDefined = 4;
  constexpr const char* kTypesKey = "tokenizer.ggml.token_type";
  const int vocabulary = target.shape().vocabulary;
  std::vector<int32_t> ids(ceil_div(2 * vocabulary, 5));
  std::iota(ids.begin(), ids.end(), 0);
  const Metadata& keys = target.stored_keys();
  const auto types =
      keys.has(kTypesKey) ? keys.integers(kTypesKey, 0, kAnyCount) : std::vector<int>{};
  for (auto id = static_cast<int>(ids.size()); id < vocabulary && id < std::ssize(types); ++id) {
    if (types[id] == kControl || types[id] == kUserDefined) ids.push_back(id);
  }
  return ids;
}

// x = from_embedding(embedding_norm(embedding)) + from_hidden(hidden_norm(h)), then the layers.
// h is the target's hidden state after its final norm, or else to_hidden(the head's own).
class Mtp final : public MtpHead {
 public:
  Mtp(Loader& loader, const Target* target, const DraftOptions& options)
      : prefix_(loader.keys().text("general.architecture") + ".") {
    const Metadata& keys = loader.keys();
    const bool assistant = is_gemma4_assistant(keys);
    const int width = keys.integer(prefix_ + "embedding_length", 1, kMaxWidth);
    const int hidden =
        assistant ? keys.integer(prefix_ + "embedding_length_out", 1, kMaxWidth) : width;
    epsilon_ = static_cast<float>(keys.real(prefix_ + "attention.layer_norm_rms_epsilon", 0));
    attention_shape_.hidden_size = width;
    attention_shape_.max_rows = loader.max_rows();
    attention_shape_.context = read_context_length(keys, prefix_);
    if (target) bind(keys, *target, assistant, hidden);

    if (assistant) {
      load_assistant(loader, target, hidden);
    } else {
      load_qwen35_block(loader, target);
      load_shortlist(loader, target, options);
    }
    if (options.shortlist == true && shortlist_.empty()) {
      keys.refuse(Fault::Argument, "the drafter has no shortlist");
    }

    // Position p reads the hidden state of p - 1, so the window is 2.
    attention_shape_.layers = static_cast<int>(layers_.size());
    const AuxCache hidden_states{.row_bytes = hidden * static_cast<int>(sizeof(float)),
                                 .window = 2};
    if (!assistant) attention_shape_.declare(hidden_states);
    shape_ = attention_shape_;
    if (assistant) shape_.cache.clear(), shape_.declare(hidden_states);

    aux_hidden_.final_state = loader.buffer<float>(static_cast<size_t>(zero_row() + 1) * hidden);
    floats_ = loader.rows(hidden);
    embedded_ = loader.activations(hidden);
    hidden_ = loader.activations(hidden);
    x_ = loader.rows(width);
    normed_ = loader.activations(width);
  }

  const ModelShape& shape() const override { return shape_; }
  const AuxHidden& aux_hidden() const override { return aux_hidden_; }
  std::span<const int32_t> shortlist() const override { return shortlist_; }
  const int32_t* device_shortlist() const override { return device_shortlist_; }

  // With one layer, the keys and values follow from its input alone.
  void extend_cache(Backend& ops, const MtpRows& rows) const override {
    layers_.front()->cache_context(combine_inputs(ops, rows), *normed_);
  }

  void forward(Backend& ops, const MtpRows& rows, bool shortlisted, float* logits) const override {
    const ForwardPass pass = combine_inputs(ops, rows);
    for (size_t i = 0; i < layers_.size(); ++i) layers_[i]->run(pass, norms_[i + 1]);
    ops.project_logits(*normed_, shortlisted ? *short_head_ : *head_, pass.rows(), 1, 0, logits);
  }

 private:
  // Leaves the first layer's input in x_ and normed_.
  ForwardPass combine_inputs(Backend& ops, const MtpRows& rows) const {
    const int count = rows.batch.row_count;
    const int32_t* index = rows.hidden_index;
    if (hidden_norm_.weight) {
      ops.rms_norm_floats(index ? hidden_states() : x_, index, count, hidden_->width,
                          index ? target_norm_ : norms_.back(), floats_);
      ops.rms_norm(floats_, nullptr, count, hidden_norm_, *hidden_);
    } else if (index) {
      ops.rms_norm(hidden_states(), index, count, target_norm_, *hidden_);
    } else {
      ops.project_logits(*normed_, *to_hidden_, count, 1, 0, floats_);
      ops.store_activations(floats_, count, hidden_->width, 1, *hidden_, 0);
    }
    ops.embed(*embedding_, rows.tokens, rows.token_count, embedding_scale_, floats_);
    ops.rms_norm(floats_, rows.token_index, count, embedding_norm_, *embedded_);
    ops.project_residual(*embedded_, {input_[0]}, count, false, x_, norms_.front(), *normed_);
    ops.project_residual(*hidden_, {input_[1]}, count, true, x_, norms_.front(), *normed_);
    return {ops, rows.batch, attention_shape_, nullptr, x_, *normed_};
  }

  void bind(const Metadata& keys, const Target& target, bool assistant, int hidden) {
    const std::string wanted = assistant ? "gemma4" : keys.text("general.architecture");
    if (const std::string name = target.stored_keys().text("general.architecture");
        name != wanted) {
      keys.refuse(Fault::Mismatch, "the MTP head is for a ", wanted, " model, but the target is ",
                  name);
    }
    if (hidden != target.shape().hidden_size) {
      keys.refuse(Fault::Mismatch, "the MTP head reads hidden states of width ", hidden,
                  ", but the target's is ", target.shape().hidden_size);
    }
    embedding_ = target.embedding();
    head_ = target.head();
    target_norm_ = target.final_norm();
  }

  // A matrix with a row for each of the target's tokens.
  static const Weight* load_table(Loader& loader, const Target* target, const std::string& name,
                                  int width) {
    const int tokens = loader.rows_of(name);
    if (target && tokens != target->shape().vocabulary) {
      loader.keys().refuse(Fault::Mismatch, "the MTP head has ", tokens,
                           " tokens, but the target has ", target->shape().vocabulary);
    }
    return loader.matrix(name, width, tokens);
  }

  void load_qwen35_block(Loader& loader, const Target* target) {
    const int index = read_block_count(loader.keys(), prefix_) - 1;
    const int heads = loader.keys().integer(prefix_ + "nextn_predict_layers", 0, index, 1);
    if (heads != 1) {
      loader.keys().refuse(Fault::Unsupported, "it has ", heads, " MTP layers; one is supported");
    }
    if (target && index != target->shape().layers) {
      loader.keys().refuse(Fault::Mismatch, "the MTP head follows ", index,
                           " layers, but the target has ", target->shape().layers);
    }
    const BlockLoader block{loader, prefix_, index, epsilon_, attention_shape_};
    const int width = block.hidden_size();
    embedding_norm_ = block.norm("nextn.enorm");
    hidden_norm_ = block.norm("nextn.hnorm");
    input_ = loader.side_by_side(block.name("nextn.eh_proj.weight"), {width, width}, width);
    layers_.push_back(std::make_unique<PreNormLayer<SelfAttention>>(
        block, load_qwen35_attention(block), kQwen35FeedForward));
    const bool own_norm = block.has("nextn.shared_head_norm.weight");
    norms_ = {block.norm("attn_norm"),
              own_norm ? block.norm("nextn.shared_head_norm") : target_norm_};
    if (const std::string name = block.name("nextn.embed_tokens.weight"); loader.has(name)) {
      embedding_ = load_table(loader, target, name, width);
    }
    if (const std::string name = block.name("nextn.shared_head_head.weight"); loader.has(name)) {
      head_ = load_table(loader, target, name, width);
      own_head_ = true;
    }
    // The rest of the file is the target, or copies of the tensors that the head shares with it.
    for (int i = 0; i < index; ++i) loader.skip(concat("blk.", i, "."));
    for (const char* stem : {"token_embd.", "output.", "output_norm."}) loader.skip(stem);
  }

  void load_shortlist(Loader& loader, const Target* target, const DraftOptions& options) {
    if (!target || own_head_) return;
    if (!options.shortlist.value_or(target->shape().vocabulary >= kLargeVocabulary)) return;
    shortlist_ = common_tokens(*target);
    require_draft_ops(loader, static_cast<int>(shortlist_.size()));
    short_head_ = loader.gather(target->stored_head(), shortlist_);
    device_shortlist_ = loader.constants(shortlist_);
  }

  // transformers may score only the tokens near a few centroids, to save time. Scoring all of them
  // drafts no worse, so those tensors go unused.
  void load_assistant(Loader& loader, const Target* target, int hidden) {
    const Metadata& keys = loader.keys();
    const int width = attention_shape_.hidden_size, layers = read_block_count(keys, prefix_);
    const std::vector<bool> slides =
        keys.flags(prefix_ + "attention.sliding_window_pattern", layers);
    embedding_scale_ = std::sqrt(static_cast<float>(hidden));
    input_ = loader.side_by_side("nextn.pre_projection.weight", {hidden, hidden}, width);
    to_hidden_ = loader.matrix("nextn.post_projection.weight", width, hidden);
    head_ = load_table(loader, target,
                       loader.has("output.weight") ? "output.weight" : "token_embd.weight", width);
    for (const char* stem : {"token_embd.", "masked_embd_"}) loader.skip(stem);
    for (int i = 0; i < layers; ++i) {
      const BlockLoader block{loader, prefix_, i, epsilon_, attention_shape_};
      const AttentionConfig config = load_gemma4_attention(block, slides[i]);
      attention_shape_.cache.push_back(borrowed_cache(block, config, target));
      block.require(loader.traits().attention(attention_shape_.cache.back()), "attention");
      norms_.push_back(block.norm("attn_norm"));
      layers_.push_back(std::make_unique<Gemma4Layer>(block, config, i));
    }
    norms_.push_back(loader.norm("output_norm", width, epsilon_));
  }

  // The target's last KV cache of this layer's kind, sliding or global, as the layer sees it.
  static Attention borrowed_cache(const BlockLoader& block, const AttentionConfig& config,
                                  const Target* target) {
    const int heads = block.integer("attention.head_count", 1, kMaxHeads);
    const int kv_heads = block.integer("attention.head_count_kv", 1, heads, heads);
    Attention cache{.heads = heads, .kv_heads = kv_heads, .head_size = config.head_size};
    if (!target) return cache;
    const auto caches = std::views::reverse(target->shape().cache);
    const auto found = std::ranges::find(caches, config.window > 0,
                                         [](const Attention& each) { return each.window > 0; });
    if (found == caches.end() || found->kv_heads != kv_heads ||
        found->head_size != config.head_size || found->window == 1) {
      block.keys().refuse(Fault::Mismatch, "the MTP head's layer ", block.index, " reads a ",
                          config.window > 0 ? "sliding" : "global", " KV cache of ", kv_heads,
                          " heads of size ", config.head_size, ", which the target lacks");
    }
    cache = *found;
    cache.heads = heads;
    // It attends from the position before the anchor, to the keys in the anchor's window.
    if (cache.window > 0) --cache.window;
    return cache;
  }

  std::string prefix_;
  float epsilon_ = 0;
  ModelShape shape_;            // what each sequence keeps for it
  ModelShape attention_shape_;  // the caches that its layers read, which may be the target's
  AuxHidden aux_hidden_;

  RmsNorm target_norm_;
  const Weight* embedding_ = nullptr;
  float embedding_scale_ = 1;
  RmsNorm embedding_norm_, hidden_norm_;  // Qwen3.5 only
  const Weight* to_hidden_ = nullptr;     // Gemma 4 only
  std::vector<const Weight*> input_;      // from the embedding, and from the hidden state
  std::vector<std::unique_ptr<Layer>> layers_;
  std::vector<RmsNorm> norms_;  // before each layer, and after the last
  const Weight* head_ = nullptr;
  bool own_head_ = false;
  std::vector<int32_t> shortlist_;
  const int32_t* device_shortlist_ = nullptr;
  const Weight* short_head_ = nullptr;

  // [rows][the target's hidden size]
  float* floats_;
  Activations *embedded_, *hidden_;
  // [rows][the head's hidden size]
  float* x_;
  Activations* normed_;
};

}  // namespace

bool is_gemma4_assistant(const Metadata& keys) {
  return keys.text("general.architecture", "") == "gemma4-assistant";
}

// The key nextn_predict_layers proves nothing: some files count a block that they do not hold.
bool holds_mtp_head(const TensorReader& file) {
  const std::string name = file.keys().text("general.architecture", "");
  if (name != "qwen35" && name != "qwen35moe") return is_gemma4_assistant(file.keys());
  const int last = read_block_count(file.keys(), name + ".") - 1;
  return file.has(concat("blk.", last, ".nextn.eh_proj.weight"));
}

std::unique_ptr<MtpHead> load_mtp(Loader& loader, const Target* target,
                                  const DraftOptions& options) {
  if (options.window || options.causal || options.embedding_scale || options.yarn_factor ||
      options.pool) {
    loader.keys().refuse(Fault::Argument,
                         "an MTP head takes no draft options but shortlist and lookup");
  }
  return std::make_unique<Mtp>(loader, target, options);
}

}  // namespace draftline
