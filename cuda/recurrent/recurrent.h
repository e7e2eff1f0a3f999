// The ops of recurrent layers. ops/recurrent.h says what they compute.
#pragma once

#include "cuda/runtime/stream.h"
#include "ops/recurrent.h"

namespace draftline::cuda {

class CudaRecurrentOps final : public RecurrentOps {
 public:
  explicit CudaRecurrentOps(Stream& stream) : stream_(stream) {}

  // delta_net.cu
  void delta_net(const Activations& in, const DeltaNet& net, const RecurrentLayout& layout,
                 const ForwardBatch& batch, Activations& out) override;
  void replay_log(const DeltaNet& net, const RecurrentLayout& layout,
                  const ForwardBatch& batch) override;

  // short_convolution.cu
  void short_convolution(const Activations& in, const ShortConvolution& convolution,
                         const RecurrentLayout& layout, const ForwardBatch& batch,
                         Activations& out) override;

 private:
  Stream& stream_;
};

}  // namespace draftline::cuda
