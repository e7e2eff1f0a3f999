// DeepSeek-V4's latent attention ops. ops/latent.h says what they compute.
#pragma once

#include "cuda/runtime/stream.h"
#include "ops/latent.h"

namespace draftline::cuda {

class CudaLatentOps final : public LatentOps {
 public:
  explicit CudaLatentOps(Stream& stream) : stream_(stream) {}

  // latent_projections.cu
  static std::string groups_refusal(const Tensor& matrix);  // empty if load_groups takes it
  void project(const Activations& in, const LatentLayer& layer, const ForwardBatch& batch,
               const LatentQueries& q) override;
  std::unique_ptr<Weight> load_groups(const Tensor& matrix, int groups) override;
  void project_groups(const Activations& in, const Weight& weight, int groups, int rows,
                      Activations& out) override;

  // indexer.cu
  void select_top_k(const Indexer& indexer, const ForwardBatch& batch,
                    const LatentQueries& q) override;

  // latent_attention.cu
  static size_t workspace_bytes(const LatentLayer& layer);
  void attend(const LatentLayer& layer, const ForwardBatch& batch, const LatentQueries& q,
              Activations& out) override;

 private:
  // The indexer and attention need much workspace for each row, so they cut a batch into chunks.
  static constexpr int kChunkRows = 64;

  Stream& stream_;
};

}  // namespace draftline::cuda
