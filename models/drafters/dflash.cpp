// Loads and runs the backbone of every block drafter, and chooses its draft head from the file's
// tensors.
#include "models/drafters/dflash.h"

#include <algorithm>
#include <utility>

#include "models/drafters/dflash2.h"
#include "models/drafters/domino.h"
#include "models/drafters/draft_stack.h"
#include "models/drafters/dspark.h"
#include "models/drafters/token_ids.h"
#include "models/layers/layer.h"

namespace draftline {
namespace {

constexpr size_t kMaxAuxLayers = 64;
constexpr const char* kShortlistKey = "draftline.shortlist";

enum class Kind { DFlash, DFlash2, DSpark, Domino };

// Each head has a table with a row for every token. Any second head's tensors go unused, which is
// refused.
constexpr std::pair<Kind, const char*> kTables[] = {{Kind::DSpark, "markov_w1.weight"},
                                                    {Kind::DFlash2, "selector_predecessor.weight"},
                                                    {Kind::Domino, "domino_up.weight"}};

Kind kind_of(const Loader& loader) {
  for (const auto& [kind, table] : kTables) {
    if (loader.has(table)) return kind;
  }
  return Kind::DFlash;
}

// Without a target, the drafter's tensors must at least agree with each other.
int vocabulary_of(const Loader& loader, const Target* target) {
  if (target) return target->shape().vocabulary;
  for (const auto& [kind, table] : kTables) {
    if (loader.has(table)) return loader.rows_of(table);
  }
  if (loader.has("token_embd.weight")) return loader.rows_of("token_embd.weight");
  const bool whole_head = loader.has("output.weight") && !loader.has("d2t");
  return whole_head ? loader.rows_of("output.weight") : kAnyCount;
}

void refuse_draft_variants(const Metadata& keys) {
  for (const auto& [key, value] : keys.entries()) {
    if (key.starts_with("lilicorr.") || key.starts_with("dflash.lilicorr")) {
      keys.refuse(Fault::Unsupported, "the LiliCorr head (", key, ") is not supported");
    }
  }
  for (const char* key : {"dflash.attention.kv_lora_rank", "dflash.attention.value_scale"}) {
    if (keys.real(key, 0, 0) > 0) keys.refuse(Fault::Unsupported, key, " is not supported");
  }
}

// llama.cpp writes "off" as an absent key or as 0.
float read_scale(const Metadata& keys, const char* key) {
  const double scale = keys.real(key, 0, 0);
  return scale > 0 ? static_cast<float>(scale) : 1;
}

// Most rows of an LM head are for tokens that seldom come. A file may list the frequent ones, and
// the drafter then computes only their logits.
std::vector<int32_t> read_shortlist(const Loader& loader, Kind kind, int vocabulary,
                                    const DraftOptions& options) {
  const Metadata& keys = loader.keys();
  if (!keys.has(kShortlistKey)) return {};
  if (kind != Kind::DFlash || loader.has("output.weight")) {
    keys.refuse(Fault::Unsupported, kShortlistKey,
                " is only for a DFlash drafter that shares its target's head");
  }
  std::vector<int32_t> ids = key_tokens(keys, kShortlistKey, vocabulary);
  if (!options.shortlist.value_or(options.shortlist_by_default)) ids.clear();
  return ids;
}

// Samples every draft from its own row alone.
class IndependentDrafts final : public DraftHead {
 public:
  IndependentDrafts(Loader& loader, const Backbone& backbone) : backbone_(backbone) {
    if (backbone.ids) require_draft_ops(loader, backbone.columns);
  }

  void sample(Backend& ops, const Activations&, const DraftPass& pass) const override {
    if (!backbone_.ids) {
      ops.sample(pass.logits, pass.drafts, backbone_.columns, pass.sampling_rows, pass.tokens,
                 /*fallback=*/0);
      return;
    }
    // sample() would key its noise by column, where the target's is keyed by token.
    for (DraftStep step{pass.sequences, 0}; step.index < pass.sequences.longest; ++step.index) {
      ops.drafting().sample_draft_step(backbone_.whole(pass.logits), step, pass.slots(), {});
    }
  }

 private:
  Backbone backbone_;
};

std::unique_ptr<DraftHead> load_head(Loader& loader, Kind kind, const Backbone& backbone,
                                     const DraftOptions& options) {
  if (kind == Kind::Domino) {
    return load_domino(loader, backbone, options.pool.value_or(kDefaultPool));
  }
  if (options.pool) {
    loader.keys().refuse(Fault::Argument, "only a Domino drafter has a candidate pool");
  }
  if (kind == Kind::DSpark) return load_dspark(loader, backbone);
  if (kind == Kind::DFlash2) return load_selector(loader, backbone);
  return std::make_unique<IndependentDrafts>(loader, backbone);
}

class DFlash final : public DraftModel {
 public:
  DFlash(Loader& loader, Kind kind, const Target* target, const DraftOptions& options)
      : block_size_(loader.keys().integer("dflash.block_size", 2, kMaxDrafts + 1, 16)),
        stack_(load_draft_stack(loader, kind == Kind::DFlash2 ? block_size_ : 0, options)) {
    const Metadata& keys = loader.keys();
    const int width = shape().hidden_size;
    first_row_ = keys.flag("dflash.sample_from_anchor", kind == Kind::DSpark) ? 0 : 1;
    // Domino drafts one token fewer than the block in both layouts, so that a verifying pass has as
    // many rows as the block.
    max_drafts_ = std::min(block_size_ - (kind == Kind::Domino ? 1 : first_row_), kMaxDrafts);
    mask_token_ = keys.integer("tokenizer.ggml.mask_token_id", 0, kAnyCount);
    embedding_scale_ = read_scale(keys, "dflash.embedding_scale");
    logit_scale_ = read_scale(keys, "dflash.logit_scale");
    softcap_ = static_cast<float>(keys.real("dflash.final_logit_softcapping", 0, 0));

    aux_hidden_ = {keys.integers("dflash.target_layers", 0, kAnyCount), kResidualScale};
    if (aux_hidden_.depths.empty() || aux_hidden_.depths.size() > kMaxAuxLayers) {
      keys.refuse(Fault::Format, "dflash.target_layers must list 1 to ", kMaxAuxLayers, " layers");
    }
    if (target) check_fit(keys, target->shape());
    const int aux_width = static_cast<int>(aux_hidden_.depths.size()) * width;
    fc_ = {loader.matrix("fc.weight", aux_width, width)};
    // This norm undoes kResidualScale exactly, given an epsilon scaled to match.
    context_norm_ =
        loader.norm("enc.output_norm", width, stack_->epsilon() * kResidualScale * kResidualScale);
    aux_hidden_.out = loader.activations(aux_width);
    fused_ = loader.rows(width);
    context_ = loader.activations(width);

    head_ = load_head(loader, kind, load_vocabulary(loader, kind, target, options), options);
  }

  const ModelShape& shape() const override { return stack_->shape(); }
  const AuxHidden& aux_hidden() const override { return aux_hidden_; }
  int block_size() const override { return block_size_; }
  int max_drafts() const override { return max_drafts_; }
  int32_t mask_token() const override { return mask_token_; }
  int first_row() const override { return first_row_; }
  int logit_columns() const override { return output_->outputs; }
  int column_of(int32_t token) const override {
    return ids_.empty() ? token : static_cast<int>(std::ranges::find(ids_, token) - ids_.begin());
  }
  bool has_confidence() const override { return head_->has_confidence(); }

  void extend_cache(Backend& ops, const ForwardBatch& batch) const override {
    ops.project_residual(*aux_hidden_.out, fc_, batch.row_count, false, fused_, context_norm_,
                         *context_);
    stack_->cache_context(ops, *context_, batch);
  }

  // The block's keys and values land past the committed rows, where extend_cache() overwrites them.
  void propose(Backend& ops, const DraftPass& pass) const override {
    stack_->forward(ops, *embedding_, embedding_scale_, pass.batch, pass.inputs, nullptr);
    const Activations& states = stack_->select(ops, pass.select, pass.drafts);
    ops.project_logits(states, *output_, pass.drafts, logit_scale_, softcap_, pass.logits);
    head_->sample(ops, states, pass);
  }

 private:
  // The embedding and the output matrix are the target's, unless the file has its own.
  Backbone load_vocabulary(Loader& loader, Kind kind, const Target* target,
                           const DraftOptions& options) {
    const int width = shape().hidden_size;
    const int vocabulary = vocabulary_of(loader, target);
    const bool reduced = loader.has("d2t");
    if (options.shortlist == true && (reduced || !loader.keys().has(kShortlistKey))) {
      loader.keys().refuse(Fault::Argument, "the drafter has no shortlist");
    }
    ids_ = reduced ? tensor_tokens(loader, "d2t", vocabulary)
                   : read_shortlist(loader, kind, vocabulary, options);
    const int columns = ids_.empty() ? vocabulary : static_cast<int>(ids_.size());
    if (target) embedding_ = target->embedding(), output_ = target->head();
    if (loader.has("token_embd.weight")) {
      embedding_ = loader.matrix("token_embd.weight", width, vocabulary);
    }
    if (reduced || loader.has("output.weight")) {
      output_ = loader.matrix("output.weight", width, columns);
    } else if (target && !ids_.empty()) {
      output_ = loader.gather(target->stored_head(), ids_);
    }
    return {.width = width,
            .vocabulary = vocabulary,
            .columns = columns,
            .ids = ids_.empty() ? nullptr : loader.constants(ids_),
            .embedding = embedding_,
            .max_sequences = std::min(kMaxRows / block_size_, kMaxLogitRows / 2),
            .max_drafts = max_drafts_,
            .unnormed = stack_->unnormed()};
  }

  void check_fit(const Metadata& keys, const ModelShape& target) const {
    if (shape().hidden_size != target.hidden_size) {
      keys.refuse(Fault::Mismatch, "the drafter's width is ", shape().hidden_size,
                  ", but the target's is ", target.hidden_size);
    }
    if (const int deepest = std::ranges::max(aux_hidden_.depths); deepest > target.layers) {
      keys.refuse(Fault::Mismatch, "the drafter reads the stream after ", deepest,
                  " layers, but the target has ", target.layers);
    }
    if (mask_token_ >= target.vocabulary) {
      keys.refuse(Fault::Mismatch, "the drafter's mask token is ", mask_token_,
                  ", but the target has ", target.vocabulary, " tokens");
    }
  }

  int block_size_;
  std::unique_ptr<LayerStack> stack_;
  AuxHidden aux_hidden_;
  Linear fc_;
  RmsNorm context_norm_;
  const Weight* embedding_ = nullptr;
  const Weight* output_ = nullptr;
  std::vector<int32_t> ids_;  // the token of each of its rows; empty if it has them all
  std::unique_ptr<DraftHead> head_;
  int first_row_;
  int max_drafts_;
  int32_t mask_token_;
  float embedding_scale_;
  float logit_scale_;
  float softcap_;

  float* fused_;          // [rows][hidden_size], the auxiliary hidden states after fc
  Activations* context_;  // RMSNorm(fused_)
};

}  // namespace

std::unique_ptr<DraftModel> load_dflash(Loader& loader, const Target* target,
                                        const DraftOptions& options) {
  refuse_draft_variants(loader.keys());
  return std::make_unique<DFlash>(loader, kind_of(loader), target, options);
}

}  // namespace draftline
