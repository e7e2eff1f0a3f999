#pragma once

#include "cuda/runtime/stream.h"
#include "ops/latent.h"

namespace draftline::cuda {

class CudaLatentOps final : public LatentOps {
 public:
  explicit CudaLatentOps(Stream& stream) : stream_(stream) {}

  // latent_rows.cu
  void project(const Activations& in, const LatentLayer& layer, const ForwardBatch& batch,
               const LatentQueries& q) override;
  std::unique_ptr<Weight> load_groups(const Tensor& matrix, int groups) override;
  void project_groups(const Activations& in, const Weight& weight, int groups, int rows,
                      Activations& out) override;

  // indexer.cu
  void select_top_k(const Indexer& indexer, const ForwardBatch& batch,
                    const LatentQueries& q) override;

  // latent_attention.cu
  void attend(const LatentLayer& layer, const ForwardBatch& batch, const LatentQueries& q,
              Activations& out) override;

 private:
  // The last two need much scratch for each row, so they take a long step in batches.
  static constexpr int kBatchRows = 64;

  Stream& stream_;
};

}  // namespace draftline::cuda
