// The ops of the drafters' heads. ops/drafting.h says what they compute.
#pragma once

#include "cuda/runtime/stream.h"
#include "ops/drafting.h"

namespace draftline::cuda {

inline constexpr int kPoolBlockCandidates = 8;  // that one block corrects and samples from

class CudaDraftOps final : public DraftOps {
 public:
  explicit CudaDraftOps(Stream& stream) : stream_(stream) {}

  // draft_steps.cu
  void project_cell(const Activations& in, const Weight& weight, const RnnCell& cell,
                    const DraftStep& step, Activations* out) override;
  void sample_draft_step(const DraftStepLogits& logits, const DraftStep& step,
                         const DraftSlots& slots, const PreviousEmbedding& prev_embedding) override;
  void sample_from_pool(const Activations& in, const CandidatePool& pool, float* logits,
                        int columns, const DraftStep& step, const DraftSlots& slots,
                        const PreviousEmbedding& prev_embedding) override;

  // candidates.cu
  void max_from_step(const float* logits, int columns, const DraftStep& step, float* out) override;
  void top_k(const float* logits, int rows, int columns, int k, int32_t* ids,
             float* values) override;
  void score_edges(const Candidates& candidates, const DraftSequences& sequences,
                   const Lattice& lattice) override;
  void walk(const Lattice& lattice, const int32_t* ids, int count, const DraftSequences& sequences,
            const DraftSlots& slots) override;

  // convolution.cu
  void convolve_input(const Activations& in, const Convolution& convolution, int rows, int block,
                      Activations& out) override;
  void convolve_output(const Activations& in, const Linear& linear, const Convolution& convolution,
                       int rows, int block, float* x) override;

 private:
  Stream& stream_;
  // Each block's winner in sample_from_pool. The stream's workspace then holds a matmul's sums.
  Memory pool_winners_ =
      stream_.allocate(sizeof(uint64_t) * kMaxLogitRows * kMaxTopK / kPoolBlockCandidates);
};

}  // namespace draftline::cuda
