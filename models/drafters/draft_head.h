// What turns the block backbone's logits into drafts. The kinds of drafter differ in little else.
#pragma once

#include <cstdint>

#include "model/model.h"

namespace draftline {

inline constexpr int kMaxHeadWidth = 1 << 14;  // of a head's own states

// What a head needs to know of its backbone.
struct Backbone {
  int width;
  int vocabulary;
  int columns;         // of the logits: fewer than the vocabulary if it is reduced
  const int32_t* ids;  // then, the token of each column
  const Weight* embedding;
  int max_chains;  // in one pass
  int max_drafts;  // in one chain
  // If set, a confidence head reads this: each draft's state before the final norm.
  const Activations* unnormed;

  LinkLogits whole(float* logits, const float* addition = nullptr) const {
    return {logits, columns, ids, addition};
  }
};

class DraftHead {
 public:
  virtual ~DraftHead() = default;
  virtual bool has_confidence() const { return false; }

  // `states` and pass.logits hold the backbone's result for each draft.
  virtual void draw(Backend& ops, const Activations& states, const DraftPass& pass) const = 0;
};

// Gives a chain's first link what draw_link gives the others.
inline void feed_anchors(Backend& ops, const Chains& chains, const Feedback& feedback) {
  ops.embed(*feedback.table, chains.anchors, chains.count, 1, feedback.floats);
  ops.tap(feedback.floats, chains.count, feedback.table->inputs, 1, *feedback.rows, 0);
}

}  // namespace draftline
