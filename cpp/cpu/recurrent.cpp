#include "cpu/recurrent.h"

#include <array>

#include "cpu/delta_head.h"
#include "cpu/matmul.h"

namespace draftline::cpu {
namespace {

class CpuRecurrentOps final : public RecurrentOps {
 public:
  CpuRecurrentOps(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  void delta_net(const Activations& in, const DeltaNet& net,
                 const RecurrentLayout& recurrent_layout, const ForwardBatch& batch,
                 Activations& out) override {
    const int rows = batch.row_count;
    const size_t width = net.projected_width();
    auto* projected = projected_.reserve<float>(width * rows);
    std::array<Matmul, 4> matmuls;
    float* column = projected;
    for (size_t i = 0; i < matmuls.size(); ++i) {
      if (!net.projections[i].weight) continue;
      matmuls[i] = prepare(pool_, in, net.projections[i], rows, column);
      matmuls[i].args.out_stride = width;
      column += net.projections[i].weight->outputs;
    }
    run_together(pool_, {matmuls[0], matmuls[1], matmuls[2], matmuls[3]}, rows);
    run_heads(net, recurrent_layout, batch, projected, overwrite(out));
  }

  void replay_log(const DeltaNet& net, const RecurrentLayout& recurrent_layout,
                  const ForwardBatch& batch) override {
    run_heads(net, recurrent_layout, batch, nullptr, nullptr);
  }

 private:
  void run_heads(const DeltaNet& net, const RecurrentLayout& recurrent_layout,
                 const ForwardBatch& batch, const float* projected, float* out) {
    const size_t matrix = static_cast<size_t>(net.head_size) * net.head_size;
    auto* matrices = matrices_.reserve<float>(matrix * pool_.size());
    // Head-major, so that each thread's share has long slices and short ones alike.
    pool_.for_each(net.value_heads * batch.slice_count, [&](int index, int thread) {
      kernels_.run_delta_head({net, recurrent_layout, batch.slices[index % batch.slice_count],
                               index / batch.slice_count, projected, out,
                               matrices + thread * matrix});
    });
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch projected_, matrices_;
};

}  // namespace

std::unique_ptr<RecurrentOps> make_recurrent_ops(const Kernels& kernels, ThreadPool& pool) {
  return std::make_unique<CpuRecurrentOps>(kernels, pool);
}

}  // namespace draftline::cpu
