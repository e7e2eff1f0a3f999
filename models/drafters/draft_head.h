// What turns the block backbone's logits into drafts. The kinds of drafter differ in little else.
#pragma once

#include <cstdint>

#include "model/draft_model.h"
#include "model/loader.h"

namespace draftline {

inline constexpr int kMaxHeadWidth = 1 << 14;  // of a head's own states

// What a head needs to know of its backbone.
struct Backbone {
  int width;
  int vocabulary;
  int columns;         // of the logits: fewer than the vocabulary if it is reduced
  const int32_t* ids;  // the token of each column if the vocabulary is reduced, or null
  const Weight* embedding;
  int max_sequences;  // in one pass
  int max_drafts;     // in one sequence
  // If set, a confidence head reads this: each draft's state before the final norm.
  const Activations* unnormed;

  DraftStepLogits whole(float* logits, const float* addition = nullptr) const {
    return {logits, columns, ids, addition};
  }
};

class DraftHead {
 public:
  virtual ~DraftHead() = default;
  virtual bool has_confidence() const { return false; }

  // `states` and pass.logits hold the backbone's result for each draft.
  virtual void sample(Backend& ops, const Activations& states, const DraftPass& pass) const = 0;
};

// Refuses the drafter if the back end lacks DraftOps for it. The arguments are those of
// BackendTraits::draft_head.
inline void require_draft_ops(Loader& loader, int columns, int top_k = 0) {
  loader.require(loader.traits().draft_head(columns, top_k), "its draft head");
}

// Embeds the anchors for the first draft step, as sample_draft_step does for the later ones.
inline void feed_anchors(Backend& ops, const DraftSequences& sequences,
                         const PreviousEmbedding& prev_embedding) {
  ops.embed(*prev_embedding.table, sequences.anchors, sequences.count, 1, prev_embedding.floats);
  ops.store_activations(prev_embedding.floats, sequences.count, prev_embedding.table->inputs, 1,
                        *prev_embedding.rows, 0);
}

}  // namespace draftline
