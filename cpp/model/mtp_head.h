// What the engine knows of a multi-token prediction (MTP) head: a few layers that predict token
// p + 1 from token p and the target's final hidden state at p - 1. Each further draft repeats that
// step, with the head's own output in place of the target's hidden state.
#pragma once

#include <cstdint>
#include <span>

#include "model/target.h"

namespace draftline {

// The rows of one pass of the head. The pointers are to device memory.
struct MtpRows {
  ForwardBatch batch;
  const int32_t* tokens;
  int token_count;
  const int32_t* token_index;  // per row, into `tokens`; null if the rows are the tokens
  // Per row, into hidden_states(); null to continue from the same row of the head's last pass.
  const int32_t* hidden_index;
};

class MtpHead {
 public:
  // hidden_states() has the rows of the target's last pass, kMaxRows more for hidden states kept
  // from earlier passes, and a row of zeros, which stands for the one before position 0.
  int first_kept_row() const { return shape().max_rows; }
  int zero_row() const { return first_kept_row() + kMaxRows; }

  virtual ~MtpHead() = default;

  // Its one AuxCache holds the target's latest hidden states. A head without a KV cache of its own
  // attends to the target's.
  virtual const ModelShape& shape() const = 0;
  virtual const AuxHidden& aux_hidden() const = 0;
  // [zero_row() + 1][the target's hidden size], before the target's final norm.
  float* hidden_states() const { return aux_hidden().final_state; }
  bool reads_target_cache() const { return shape().cache.empty(); }

  // The tokens that a smaller copy of the LM head covers, in ascending order; empty without one.
  virtual std::span<const int32_t> shortlist() const = 0;
  virtual const int32_t* device_shortlist() const = 0;

  // Writes the rows' keys and values to the head's own cache, and nothing else.
  virtual void extend_cache(Backend& ops, const MtpRows& rows) const = 0;
  // `logits` has a column for each token of the shortlist, or else of the vocabulary.
  virtual void forward(Backend& ops, const MtpRows& rows, bool shortlisted,
                       float* logits) const = 0;
};

}  // namespace draftline
