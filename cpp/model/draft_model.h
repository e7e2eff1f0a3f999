// What the engine knows of a block drafter: a draft model that reads the target's hidden states
// and proposes a whole block of tokens in one forward pass.
#pragma once

#include <cstdint>
#include <optional>

#include "model/target.h"
#include "ops/drafting.h"

namespace draftline {

inline constexpr int kMaxDrafts = 63;  // in one speculative step

// One forward pass of a block drafter, with a slice of block_size() rows for each sequence.
struct DraftPass {
  ForwardBatch batch;
  const int32_t* inputs;             // per row: the anchor (the last token), then mask tokens
  int drafts;                        // over all sequences
  const int32_t* select;             // per draft: the row that predicts it
  const SamplingRow* sampling_rows;  // per draft
  float* logits;                     // per draft
  int32_t* tokens;                   // indexed by SamplingRow::slot; never set to kNoToken
  DraftSequences sequences;          // which drafts belong to each sequence
  float* confidence;                 // per draft, from a drafter that has it; may be null

  DraftSlots slots() const { return {sampling_rows, tokens}; }
};

// Each optional that is set replaces what the drafter's file says.
struct DraftOptions {
  std::optional<int> window;  // for every layer; 0 is unlimited
  std::optional<bool> causal;
  std::optional<double> embedding_scale;
  std::optional<double> yarn_factor;
  std::optional<int> yarn_context;  // with yarn_factor: the length that it stretches
  std::optional<int> pool;          // Domino's candidates; 0 is the whole vocabulary
  std::optional<bool> shortlist;    // whether to draft only from the file's shortlist of tokens
  // What an unset `shortlist` means for a file that has one. The LM head is much of the cost of
  // drafting on a CPU; on a GPU the saving is not worth the missed drafts.
  bool shortlist_by_default = true;
};

class DraftModel {
 public:
  virtual ~DraftModel() = default;
  virtual const ModelShape& shape() const = 0;
  virtual const AuxHidden& aux_hidden() const = 0;
  virtual int block_size() const = 0;
  virtual int max_drafts() const = 0;
  virtual int32_t mask_token() const = 0;
  virtual int first_row() const = 0;      // the row of a block that predicts the first draft
  virtual int logit_columns() const = 0;  // fewer than the vocabulary if it drafts only some tokens
  virtual int column_of(int32_t token) const = 0;  // in the logits, of a token that it drafted
  virtual bool has_confidence() const = 0;

  // Extends the draft KV cache from the auxiliary hidden states of the target's last forward pass.
  // `batch` has that pass's rows, with the draft caches' page tables.
  virtual void extend_cache(Backend& ops, const ForwardBatch& batch) const = 0;
  virtual void propose(Backend& ops, const DraftPass& pass) const = 0;
};

}  // namespace draftline
