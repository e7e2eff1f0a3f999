#pragma once

#include "cuda/stream.h"
#include "ops/drafting.h"

namespace draftline::cuda {

// The heads' ops. ops/drafting.h says what they compute.
class CudaDraftOps final : public DraftOps {
 public:
  explicit CudaDraftOps(Stream& stream) : stream_(stream) {}

  // links.cu
  void project_cell(const Activations& in, const Weight& weight, const Cell& cell, const Link& link,
                    Activations* out) override;
  void project_pool(const Activations& in, const Pool& pool, const Link& link, float* out) override;
  void draw_link(const LinkLogits& logits, const Link& link, const DraftSlots& slots,
                 const Feedback& feedback) override;

  // candidates.cu
  void max_from_link(const float* logits, int columns, const Link& link, float* out) override;
  void top_k(const float* logits, int rows, int columns, int k, int32_t* ids,
             float* values) override;
  void score_edges(const Candidates& candidates, const Chains& chains,
                   const Lattice& lattice) override;
  void walk(const Lattice& lattice, const int32_t* ids, int count, const Chains& chains,
            const DraftSlots& slots) override;

  // convolution.cu
  void convolve_input(const Activations& in, const Convolution& convolution, int rows, int block,
                      Activations& out) override;
  void convolve_output(const Activations& in, const Linear& linear, const Convolution& convolution,
                       int rows, int block, float* x) override;

 private:
  Stream& stream_;
};

}  // namespace draftline::cuda
