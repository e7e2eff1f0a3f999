#include "cpu/recurrent.h"

#include <array>
#include <span>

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

  void short_convolution(const Activations& in, const ShortConvolution& convolution,
                         const RecurrentLayout& recurrent_layout, const ForwardBatch& batch,
                         Activations& out) override {
    constexpr int kChannels = 32;
    const size_t width = convolution.width;
    auto* projected = projected_.reserve<float>(3 * width * batch.row_count);
    const Matmul matmul = prepare(pool_, in, convolution.projection, batch.row_count, projected);
    for_each_panel(pool_, matmul, matmul.panels, batch.row_count, matmul);
    float* values = overwrite(out);
    const int cost = 2 * kChannels * batch.row_count;
    pool_.for_each_light(convolution.width / kChannels, cost, [&](int strip, int) {
      for (const SequenceSlice& slice : std::span(batch.slices, batch.slice_count)) {
        convolution.run<kChannels>(
            recurrent_layout, slice, strip * kChannels,
            [=](int row, int column) { return projected[3 * width * row + column]; },
            [=](int row, int channel, float value) { values[width * row + channel] = value; });
      }
    });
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
