// Domino's draft head, which samples one draft after another, each with a GRU's correction to its
// logits.
#include "models/drafters/domino.h"

namespace draftline {
namespace {

class Domino final : public DraftHead {
 public:
  Domino(Loader& loader, const Backbone& backbone, int pool)
      : backbone_(backbone),
        gru_width_(loader.columns_of("domino_gru_state.weight", kMaxHeadWidth)),
        rank_(loader.columns_of("domino_up.weight", kMaxHeadWidth)),
        plain_prefix_(loader.keys().integer("dflash.domino.plain_prefix", 0, kMaxDrafts)),
        pool_(pool < backbone.columns ? pool : 0) {
    if (pool_ < 0 || pool_ > kMaxTopK) {
      fail(Fault::Argument, "the candidate pool must be from 0 to ", kMaxTopK,
           " tokens or hold all ", backbone.columns, ", not ", pool);
    }
    if (loader.has("d2t")) {
      loader.keys().refuse(Fault::Unsupported, "Domino cannot have a reduced vocabulary (d2t)");
    }
    require_draft_ops(loader, backbone.columns, pool_);
    const int width = backbone.width;
    gru_input_ = loader.matrix("domino_gru_input.weight", width, 3 * gru_width_);
    gru_state_ = loader.matrix("domino_gru_state.weight", gru_width_, 3 * gru_width_);
    const auto down = loader.side_by_side("domino_down.weight", {width, gru_width_}, rank_);
    down_hidden_ = down[0];
    down_state_ = down[1];
    up_ = loader.matrix("domino_up.weight", rank_, backbone.columns);
    Loader::mark_reread({gru_input_, gru_state_, down_state_, up_});

    const size_t sequences = backbone.max_sequences;
    previous_ = {backbone.embedding, loader.rows(width), loader.activations(width)};
    recurrent_ = loader.rows(3 * gru_width_);
    state_ = loader.rows(gru_width_);
    state_rows_ = loader.activations(gru_width_);
    precomputed_ = loader.rows(rank_);
    code_ = loader.rows(rank_);
    code_rows_ = loader.activations(rank_);
    wide_ = loader.buffer<float>(sequences * backbone.columns);
    if (pool_ == 0) return;
    pool_columns_ = loader.buffer<int32_t>(sequences * pool_);
    pool_values_ = loader.buffer<float>(sequences * pool_);
    pool_rows_ = loader.buffer<float>(sequences * pool_ * rank_);
  }

  void sample(Backend& ops, const Activations& states, const DraftPass& pass) const override {
    const bool corrects = pass.sequences.longest > plain_prefix_;
    if (corrects) {
      ops.project_logits(states, *down_hidden_, pass.drafts, 1, 0, precomputed_);
      if (pool_ > 0) gather_pool(ops, pass);
      feed_anchors(ops, pass.sequences, previous_);
    }
    for (DraftStep step{pass.sequences, 0}; step.index < pass.sequences.longest; ++step.index) {
      if (corrects) read_previous(ops, step);
      const bool plain = step.index < plain_prefix_;
      if (!plain && pool_ > 0) {
        const CandidatePool pool{down_state_, precomputed_, pool_columns_, pool_rows_,
                                 pool_,       gru_state_,   recurrent_};
        ops.drafting().sample_from_pool(*state_rows_, pool, pass.logits, backbone_.columns, step,
                                        pass.slots(), previous_);
        continue;
      }
      if (corrects)
        ops.project_logits(*state_rows_, *gru_state_, step.sequences.count, 1, 0, recurrent_);
      ops.drafting().sample_draft_step(
          backbone_.whole(pass.logits, plain ? nullptr : correct(ops, step)), step, pass.slots(),
          previous_);
    }
  }

 private:
  void gather_pool(Backend& ops, const DraftPass& pass) const {
    const int sequences = pass.sequences.count, columns = backbone_.columns;
    ops.drafting().max_from_step(pass.logits, columns, {pass.sequences, plain_prefix_}, wide_);
    ops.drafting().top_k(wide_, sequences, columns, pool_, pool_columns_, pool_values_);
    ops.embed(*up_, pool_columns_, sequences * pool_, 1, pool_rows_);
  }

  // One step of the GRU, whose state starts from zero in every speculative step.
  void read_previous(Backend& ops, const DraftStep& step) const {
    const RnnCell cell{RnnCell::Kind::Gru, gru_width_, nullptr,
                       step.index > 0 ? recurrent_ : nullptr, state_};
    ops.drafting().project_cell(*previous_.rows, *gru_input_, cell, step, state_rows_);
  }

  // What to add to the logits of the whole vocabulary.
  const float* correct(Backend& ops, const DraftStep& step) const {
    const RnnCell cell{RnnCell::Kind::Silu, rank_, nullptr, precomputed_, code_};
    ops.drafting().project_cell(*state_rows_, *down_state_, cell, step, code_rows_);
    ops.project_logits(*code_rows_, *up_, step.sequences.count, 1, 0, wide_);
    return wide_;
  }

  Backbone backbone_;
  int gru_width_;
  int rank_;
  int plain_prefix_;  // how many leading drafts go uncorrected
  int pool_;
  const Weight *gru_input_, *gru_state_;
  const Weight *down_hidden_, *down_state_, *up_;

  PreviousEmbedding previous_;  // the embedding of the previous token
  float* recurrent_;            // [sequences][3 * gru_width], the state's part of the next gates
  float* state_;                // [sequences][gru_width]
  Activations* state_rows_;     // state_, as a matmul's input
  float* precomputed_;          // [drafts][rank], the hidden state's part of the code
  float* code_;                 // [sequences][rank], between the projector's layers
  Activations* code_rows_;      // code_, as a matmul's input
  float* wide_;  // [sequences][columns]: the pool's scores, or without one the corrections
  int32_t* pool_columns_ = nullptr;  // [sequences][pool]
  float* pool_values_ = nullptr;     // [sequences][pool]
  float* pool_rows_ = nullptr;       // [sequences][pool][rank], of up_
};

}  // namespace

std::unique_ptr<DraftHead> load_domino(Loader& loader, const Backbone& backbone, int pool) {
  return std::make_unique<Domino>(loader, backbone, pool);
}

}  // namespace draftline
