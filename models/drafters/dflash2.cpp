// DFlash2's candidate selector: top-k for each draft, edge scores between neighbouring drafts, and
// a greedy walk along them.
#include "models/drafters/dflash2.h"

#include <algorithm>

namespace draftline {
namespace {

constexpr int kMaxCandidates = 128;  // the lattice grows with the square

class Selector final : public DraftHead {
 public:
  Selector(Loader& loader, const Backbone& backbone)
      : vocabulary_(backbone.vocabulary),
        rank_(loader.keys().integer("dflash.selector_rank", 1, kMaxHeadWidth)),
        count_(loader.keys().integer("dflash.selector_top_k", 1,
                                     std::min(kMaxCandidates, vocabulary_))) {
    if (loader.has("d2t")) {
      loader.keys().refuse(Fault::Unsupported, "DFlash2 cannot have a reduced vocabulary (d2t)");
    }
    require_draft_ops(loader, vocabulary_, count_);
    project_ = loader.matrix("selector_hidden.weight", backbone.width, rank_);
    predecessor_table_ = loader.matrix("selector_predecessor.weight", rank_, vocabulary_);
    successor_table_ = loader.matrix("selector_successor.weight", rank_, vocabulary_);

    const size_t candidates = size_t{kMaxLogitRows} * count_;
    const size_t steps = static_cast<size_t>(backbone.max_sequences) * backbone.max_drafts;
    ids_ = loader.buffer<int32_t>(candidates);
    values_ = loader.buffer<float>(candidates);
    hidden_ = loader.rows(rank_);
    anchors_ = loader.rows(rank_);
    predecessors_ = loader.buffer<float>(candidates * rank_);
    successors_ = loader.buffer<float>(candidates * rank_);
    scores_ = loader.buffer<float>(steps * count_ * count_);
  }

  void sample(Backend& ops, const Activations& states, const DraftPass& pass) const override {
    const DraftSequences& sequences = pass.sequences;
    ops.drafting().top_k(pass.logits, pass.drafts, vocabulary_, count_, ids_, values_);
    ops.project_logits(states, *project_, pass.drafts, 1, 0, hidden_);
    ops.embed(*predecessor_table_, sequences.anchors, sequences.count, 1, anchors_);
    ops.embed(*predecessor_table_, ids_, pass.drafts * count_, 1, predecessors_);
    ops.embed(*successor_table_, ids_, pass.drafts * count_, 1, successors_);

    const Lattice lattice{scores_, {sequences.count, sequences.longest, count_, count_}};
    ops.drafting().score_edges(
        {count_, rank_, values_, hidden_, anchors_, predecessors_, successors_}, sequences,
        lattice);
    ops.drafting().walk(lattice, ids_, count_, sequences, pass.slots());
  }

 private:
  int vocabulary_;
  int rank_;
  int count_;  // of each draft's candidates
  const Weight *project_, *predecessor_table_, *successor_table_;

  // As in Candidates and Lattice.
  int32_t* ids_;
  float *values_, *hidden_, *anchors_, *predecessors_, *successors_, *scores_;
};

}  // namespace

std::unique_ptr<DraftHead> load_selector(Loader& loader, const Backbone& backbone) {
  return std::make_unique<Selector>(loader, backbone);
}

}  // namespace draftline
