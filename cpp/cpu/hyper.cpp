#include "cpu/hyper.h"

#include <numeric>

#include "cpu/matmul.h"

namespace draftline::cpu {
namespace {

// `count` is a multiple of 16. The separate sums let the compiler use vectors.
float dot(const float* a, const float* b, size_t count) {
  float sums[16] = {};
  for (size_t i = 0; i < count; i += std::size(sums)) {
    for (size_t lane = 0; lane < std::size(sums); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(std::begin(sums), std::end(sums), 0.0F);
}

class CpuHyperOps final : public HyperOps {
 public:
  CpuHyperOps(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  void connect(const SublayerOutput& y, const ResidualStreams& streams, const HyperConnection& next,
               int rows, Activations& out, float* mean) override {
    const int width = out.width;
    const size_t all = size_t{kStreams} * width;
    if (!y.values) {
      const Matmul matmul = prepare(pool_, *y.in, {y.weight}, rows, streams.work);
      for_each_panel(pool_, matmul, matmul.panels, rows, matmul);
    }
    pool_.for_each_light(rows, 4 * width, [&](size_t row, int) {
      advance((y.values ? y.values : streams.work) + row * width,
              y.embedding ? nullptr : &streams.mixing[row], width, streams.x + row * all,
              mean ? mean + row * width : nullptr);
    });

    // For each row, its dot products with the weights and then with itself.
    const int count = next.logits();
    pool_.for_each_light(rows * (count + 1), width / 2, [&](size_t index, int) {
      const size_t row = index / (count + 1);
      const int i = static_cast<int>(index % (count + 1));
      const float* x = streams.x + row * all;
      streams.work[row * width + i] = dot(x, i < count ? next.weights + i * all : x, all);
    });

    float* normed = overwrite(out);
    pool_.for_each_light(rows, 2 * width, [&](size_t row, int) {
      const float* dots = streams.work + row * width;
      const float scale = 1 / std::sqrt(dots[count] / static_cast<float>(all) + next.norm.epsilon);
      float logits[kHyperLogits] = {};
      for (int i = 0; i < count; ++i) logits[i] = dots[i] * scale * next.scale(i) + next.base[i];
      if (next.iterations > 0) streams.mixing[row] = next.mixing_weights(logits);

      float* input = streams.input + row * width;
      std::fill_n(input, width, 0);
      for (int stream = 0; stream < kStreams; ++stream) {
        const float pre = next.pre(logits[stream]);
        const float* x = streams.x + row * all + stream * width;
        for (int i = 0; i < width; ++i) input[i] += pre * x[i];
      }
      kernels_.rms_norm(input, width, next.norm, normed + row * width);
    });
  }

 private:
  static void advance(const float* y, const MixingWeights* mixing_weights, int width, float* x,
                      float* mean) {
    for (int i = 0; i < width; ++i) {
      const float before[kStreams] = {x[i], x[width + i], x[2 * width + i], x[3 * width + i]};
      float sum = 0;
      for (int stream = 0; stream < kStreams; ++stream) {
        sum += x[stream * width + i] =
            mixing_weights ? mixing_weights->next(stream, before, y[i]) : y[i];
      }
      if (mean) mean[i] = sum / kStreams;
    }
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
};

}  // namespace

std::unique_ptr<HyperOps> make_hyper_ops(const Kernels& kernels, ThreadPool& pool) {
  return std::make_unique<CpuHyperOps>(kernels, pool);
}

}  // namespace draftline::cpu
