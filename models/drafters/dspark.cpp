// DSpark's draft head. It samples one draft after another, and adds to each one's logits
//   bias = markov_w2(mix(markov_w1[previous token]))
// where markov_w1 is [vocabulary][rank] and markov_w2 is [logit columns][rank]. `mix` is the
// identity, a gate or an RNN, as the file's tensors say. An optional confidence head predicts each
// draft's acceptance.
#include "models/drafters/dspark.h"

#include <optional>

namespace draftline {
namespace {

// A linear layer over [hidden state, previous token's embedding]. The hidden states of all drafts
// are known before any is sampled, so their part is computed once, outside the loop.
struct SplitLayer {
  const Weight* hidden;     // the columns for the hidden state
  const Weight* embedding;  // the columns for the embedding
  const float* bias;
  float* precomputed;  // per draft: the first part's matmul

  void prepare(Backend& ops, const Activations& states, int drafts) const {
    ops.project_logits(states, *hidden, drafts, 1, 0, precomputed);
  }
};

class DSpark final : public DraftHead {
 public:
  DSpark(Loader& loader, const Backbone& backbone)
      : backbone_(backbone), rank_(loader.columns_of("markov_w1.weight", kMaxHeadWidth)) {
    require_draft_ops(loader, backbone.columns);
    const int width = backbone.width;
    previous_ = {loader.matrix("markov_w1.weight", rank_, backbone.vocabulary), loader.rows(rank_),
                 loader.activations(rank_)};
    expand_ = loader.matrix("markov_w2.weight", rank_, backbone.columns);
    bias_ = loader.buffer<float>(static_cast<size_t>(backbone.max_sequences) * backbone.columns);

    if (loader.has("markov_gate.weight")) {
      const auto parts = loader.side_by_side("markov_gate.weight", {width, rank_}, rank_);
      gate_ = {parts[0], parts[1], loader.vector("markov_gate.bias", rank_), loader.rows(rank_)};
    } else if (loader.has("markov_joint.weight")) {
      const int gates = 3 * rank_;
      const auto parts = loader.side_by_side("markov_joint.weight", {2 * rank_, width}, gates);
      joint_ = {parts[1], parts[0], loader.vector("markov_joint.bias", gates), loader.rows(gates)};
      state_ = loader.rows(rank_);
      zeros_ = loader.rows(rank_);
      joined_ = loader.activations(2 * rank_);
    }
    Loader::mark_reread(
        {expand_, gate_ ? gate_->embedding : nullptr, joint_ ? joint_->embedding : nullptr});
    if (gate_ || joint_) mixed_ = loader.activations(rank_);
    if (loader.keys().flag("dflash.has_confidence_head", loader.has("conf_proj.weight"))) {
      load_confidence(loader);
    }
  }

  bool has_confidence() const override { return confidence_.has_value(); }

  void sample(Backend& ops, const Activations& states, const DraftPass& pass) const override {
    const bool confident = confidence_ && pass.confidence;
    if (confident) {
      confidence_->prepare(ops, backbone_.unnormed ? *backbone_.unnormed : states, pass.drafts);
    }
    if (gate_) gate_->prepare(ops, states, pass.drafts);
    if (joint_) joint_->prepare(ops, states, pass.drafts);
    feed_anchors(ops, pass.sequences, previous_);

    for (DraftStep step{pass.sequences, 0}; step.index < pass.sequences.longest; ++step.index) {
      if (confident) {
        const RnnCell cell{RnnCell::Kind::Sigmoid, 1, confidence_->bias, confidence_->precomputed,
                           pass.confidence};
        ops.drafting().project_cell(*previous_.rows, *confidence_->embedding, cell, step, nullptr);
      }
      ops.project_logits(mix(ops, step), *expand_, pass.sequences.count, 1, 0, bias_);
      ops.drafting().sample_draft_step(backbone_.whole(pass.logits, bias_), step, pass.slots(),
                                       previous_);
    }
  }

 private:
  void load_confidence(Loader& loader) {
    const std::string name = "conf_proj.weight";
    const int width = backbone_.width;
    const auto parts = loader.columns_of(name, width + kMaxHeadWidth) == width
                           ? std::vector{loader.matrix(name, width, 1), loader.zeros(rank_, 1)}
                           : loader.side_by_side(name, {width, rank_}, 1);
    const float* bias = loader.has("conf_proj.bias") ? loader.vector("conf_proj.bias", 1) : nullptr;
    confidence_ = {parts[0], parts[1], bias, loader.rows(1)};
  }

  // The vector of `rank_` values that the bias is expanded from.
  const Activations& mix(Backend& ops, const DraftStep& step) const {
    if (gate_) {
      const RnnCell cell{RnnCell::Kind::Gate, rank_, gate_->bias, gate_->precomputed,
                         previous_.floats};
      ops.drafting().project_cell(*previous_.rows, *gate_->embedding, cell, step, mixed_);
      return *mixed_;
    }
    if (joint_) {
      ops.store_activations(step.index == 0 ? zeros_ : state_, step.sequences.count, rank_, 1,
                            *joined_, 0);
      ops.store_activations(previous_.floats, step.sequences.count, rank_, 1, *joined_, rank_);
      const RnnCell cell{RnnCell::Kind::Rnn, rank_, joint_->bias, joint_->precomputed, state_};
      ops.drafting().project_cell(*joined_, *joint_->embedding, cell, step, mixed_);
      return *mixed_;
    }
    return *previous_.rows;
  }

  Backbone backbone_;
  int rank_;
  PreviousEmbedding previous_;  // the embedding of the previous token
  const Weight* expand_;
  std::optional<SplitLayer> gate_, joint_, confidence_;

  float* bias_;                    // [sequences][columns]
  Activations* mixed_ = nullptr;   // [sequences][rank]
  float* state_ = nullptr;         // [sequences][rank], the RNN's
  const float* zeros_ = nullptr;   // [sequences][rank], the RNN's initial state
  Activations* joined_ = nullptr;  // [sequences][state, embedding]
};

}  // namespace

std::unique_ptr<DraftHead> load_dspark(Loader& loader, const Backbone& backbone) {
  return std::make_unique<DSpark>(loader, backbone);
}

}  // namespace draftline
