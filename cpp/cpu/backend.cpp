// The core ops and Gemma's on the CPU. Each other op group has a file of its own.
#include "cpu/backend.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "core/error.h"
#include "cpu/activations.h"
#include "cpu/attention.h"
#include "cpu/drafting.h"
#include "cpu/hyper.h"
#include "cpu/kernels.h"
#include "cpu/latent.h"
#include "cpu/matmul.h"
#include "cpu/memory.h"
#include "cpu/moe.h"
#include "cpu/packed_weight.h"
#include "cpu/recurrent.h"
#include "cpu/rope.h"
#include "cpu/sampler.h"
#include "cpu/thread_pool.h"
#include "ops/gemma.h"
#include "platform/limits.h"

namespace draftline::cpu {
namespace {

constexpr int kMaxThreads = 1024;

float gelu(float x) { return x / (1 + std::exp(-x * (kGelu.slope + kGelu.cubic * x * x))); }

class CpuBackend final : public Backend, public GemmaOps {
 public:
  CpuBackend(std::string isa, int threads)
      : isa_(std::move(isa)),
        kernels_(kernels_for(isa_)),
        pool_(threads),
        attention_(kernels_, pool_),
        samplers_(threads, Sampler(kernels_)) {}

  const BackendTraits& traits() const override { return cpu::traits(); }
  std::string description() const override {
    return concat("cpu (", isa_, ", ", pool_.size(), pool_.size() == 1 ? " thread)" : " threads)");
  }

  size_t free_memory() const override { return host::free_memory(); }

  Memory allocate(size_t bytes) override { return allocate_zeroed(bytes); }

  std::unique_ptr<Weight> load(const Tensor& matrix) override {
    return std::make_unique<PackedWeight>(matrix, kernels_, arena_, pool_);
  }

  std::unique_ptr<Activations> activations(int width, int max_rows) override {
    return std::make_unique<HostActivations>(width, max_rows);
  }

  void upload(void* device, const void* host, size_t bytes) override {
    if (bytes > 0) std::memcpy(device, host, bytes);
  }

  void copy(void* device, const void* from, size_t bytes) override { upload(device, from, bytes); }

  const void* fetch(const void* device, size_t, const std::function<void()>& meanwhile) override {
    if (meanwhile) meanwhile();
    return device;
  }

  void read_cache(const Attention& attention, const std::byte* page, int slot,
                  uint16_t* host) override {
    read_slot(attention, page, slot, host);
  }

  void run(const GraphKey&, const std::function<void()>& ops) override { ops(); }

  void read_clock(int64_t* nanoseconds) override {
    *nanoseconds =
        std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
  }

  void embed(const Weight& table, const int32_t* tokens, int rows, float scale, float* x) override {
    const int width = table.inputs;
    pool_.for_each_light(rows, width, [&](size_t row, int) {
      if (tokens[row] < 0 || tokens[row] >= table.outputs) {
        fail(Fault::Argument, "token ", tokens[row], " is not in a vocabulary of ", table.outputs);
      }
      packed(table).read_row(tokens[row], x + row * width);
      const float factor = scale * packed(table).scale_of_row(tokens[row]);
      for (float& value : std::span(x + row * width, width)) value *= factor;
    });
  }

  void rms_norm(const float* x, const int32_t* select, int rows, const RmsNorm& norm,
                Activations& out) override {
    rms_norm_floats(x, select, rows, out.width, norm, overwrite(out));
  }

  void rms_norm_floats(const float* x, const int32_t* select, int rows, int width,
                       const RmsNorm& norm, float* values) override {
    pool_.for_each_light(rows, width / 2, [&](size_t row, int) {
      const size_t source = select ? select[row] : row;
      if (norm.weight) {
        kernels_.rms_norm(x + source * width, width, norm, values + row * width);
      } else {
        std::copy_n(x + source * width, width, values + row * width);
      }
    });
  }

  void store_activations(const float* x, int rows, int width, float scale, Activations& out,
                         int column) override {
    float* values = overwrite(out) + column;
    pool_.for_each_light(rows, width / 4, [&](size_t row, int) {
      std::transform(x + row * width, x + (row + 1) * width, values + row * out.width,
                     [scale](float value) { return scale * value; });
    });
  }

  void project_qkv(const Activations& in, const QkvProjection& projection,
                   const Attention& attention, const ForwardBatch& batch, Queries q) override {
    const int rows = batch.row_count;
    const int size = attention.head_size;
    const size_t q_width = projection.q.weight ? attention.heads * size : 0;
    const size_t kv_width = projection.k.weight ? attention.kv_heads * size : 0;
    auto* k = projected_.reserve<float>(2 * (kv_width + (q.gates ? q_width : 0)) * rows);
    float* v = k + kv_width * rows;
    float* gated = v + kv_width * rows;  // [rows][heads][query, gate][size]

    const auto matmul = [&](const Linear& linear, float* out) {
      return linear.weight ? prepare(pool_, in, linear, rows, out) : Matmul{};
    };
    run_together(pool_,
                 {matmul(projection.q, q.gates ? gated : q.values), matmul(projection.k, k),
                  matmul(projection.v, v)},
                 rows);

    const auto normalize_heads = [&](float* heads, size_t width, const RmsNorm& norm) {
      for (size_t at = 0; norm.weight && at < width; at += size) {
        kernels_.rms_norm(heads + at, size, norm, heads + at);
      }
    };
    rope_.select(projection.rope, batch.row_count);
    pool_.for_each_light(rows, static_cast<int>(q_width / 2 + 2 * kv_width), [&](int row, int) {
      const auto [pages, position] = batch.rows[row];
      for (size_t at = row * q_width; q.gates && at < (row + 1) * q_width; at += size) {
        std::copy_n(gated + 2 * at, size, q.values + at);
        std::copy_n(gated + 2 * at + size, size, q.gates + at);
      }
      if (q_width > 0) {
        normalize_heads(q.values + row * q_width, q_width, projection.q_norm);
        rope_.apply(row, position, q.values + row * q_width, attention.heads, size);
        if (const float factor = projection.temperature.factor(position); factor != 1) {
          for (float& value : std::span(q.values + row * q_width, q_width)) value *= factor;
        }
      }
      std::byte* page = kv_width > 0 ? attention.page(pages, position) : nullptr;
      if (!page) return;
      float* keys = k + row * kv_width;
      float* values = v + row * kv_width;
      if (!projection.v.weight) std::copy_n(keys, kv_width, values);
      normalize_heads(values, kv_width, projection.v_norm);
      normalize_heads(keys, kv_width, projection.k_norm);
      rope_.apply(row, position, keys, attention.kv_heads, size);
      write_slot(kernels_, attention, keys, values, page, position % kPageSize);
    });
  }

  void attend(Queries q, const Attention& attention, float scale, const ForwardBatch& batch,
              Activations& out) override {
    float* values = overwrite(out);
    attention_.run(q, attention, scale, batch, values);
    if (!q.gates) return;
    pool_.for_each_light(batch.row_count, 4 * out.width, [&](size_t row, int) {
      for (size_t i = row * out.width; i < (row + 1) * out.width; ++i) {
        values[i] /= std::isinf(q.gates[i]) ? NAN : 1 + std::exp(-q.gates[i]);
      }
    });
  }

  void project_residual(const Activations& in, const Linear& linear, int rows, bool accumulate,
                        float* x, const RmsNorm& norm, Activations& out) override {
    const Matmul matmul =
        prepare(pool_, in, linear, rows, x, accumulate ? Epilogue::Add : Epilogue::Store);
    for_each_panel(pool_, matmul, matmul.panels, rows, matmul);
    rms_norm(x, nullptr, rows, norm, out);
  }

  void project_sandwich(const Activations& in, const Linear& linear, int rows,
                        const SandwichNorm& sandwich, float* x, const RmsNorm& norm,
                        Activations& out) override {
    const int width = out.width;
    auto* projected = projected_.reserve<float>(static_cast<size_t>(rows) * width);
    const Matmul matmul = prepare(pool_, in, linear, rows, projected);
    for_each_panel(pool_, matmul, matmul.panels, rows, matmul);
    float* values = overwrite(out);
    pool_.for_each_light(rows, width, [&](size_t row, int) {
      float* y = projected + row * width;
      float* stream = x + row * width;
      float* normed = values + row * width;
      if (sandwich.parallel) {
        kernels_.rms_norm(y, width, sandwich.own_norm, y);
        kernels_.rms_norm(sandwich.parallel + row * width, width, sandwich.parallel_norm, normed);
        for (int i = 0; i < width; ++i) y[i] += normed[i];
      }
      kernels_.rms_norm(y, width, sandwich.norm, y);
      for (int i = 0; i < width; ++i) stream[i] = sandwich.scale * (stream[i] + y[i]);
      kernels_.rms_norm(stream, width, norm, normed);
    });
  }

  void project_gated(const Activations& in, const Linear& gate, const Linear& up,
                     const GluActivation& gating, int rows, Activations& out) override {
    float* values = overwrite(out);
    const Matmul gates = prepare(pool_, in, gate, rows, values);
    Matmul ups = prepare(pool_, in, up, rows, values, Epilogue::Gate);
    ups.args.gating = gating;
    for_each_panel(pool_, gates, gates.panels, rows, [&](int panel, int first_row, int count) {
      gates(panel, first_row, count);
      ups(panel, first_row, count);
    });
  }

  void gate_per_layer_embedding(const Activations& in, const Weight& gate, float scale,
                                const PerLayerEmbedding& input, int rows,
                                Activations& out) override {
    const int width = out.width;
    auto* gates = projected_.reserve<float>(static_cast<size_t>(rows) * width);
    project_logits(in, gate, rows, scale, 0, gates);
    float* values = overwrite(out);
    pool_.for_each_light(rows, 4 * width, [&](size_t row, int) {
      float* value = values + row * width;
      kernels_.rms_norm(input.projected + row * input.stride, width, input.norm, value);
      for (int i = 0; i < width; ++i) {
        value[i] =
            gelu(gates[row * width + i]) * (value[i] + input.embedded[row * input.stride + i]);
      }
    });
  }

  void project_logits(const Activations& in, const Weight& head, int rows, float scale,
                      float softcap, float* logits) override {
    Matmul matmul =
        prepare(pool_, in, {&head}, rows, logits, softcap > 0 ? Epilogue::Cap : Epilogue::Store);
    matmul.args.scale = scale;
    matmul.args.softcap = softcap;
    for_each_panel(pool_, matmul, matmul.panels, rows, matmul);
  }

  void suppress(float* logits, int rows, int vocabulary, const int32_t* tokens,
                int count) override {
    for (int row = 0; row < rows; ++row, logits += vocabulary) {
      for (const int32_t token : std::span(tokens, count)) logits[token] = -INFINITY;
    }
  }

  void sample(float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
              int32_t* tokens, int32_t fallback) override {
    pool_.for_each(rows, [&](size_t row, int thread) {
      const int32_t token = samplers_[thread].sample(
          std::span(logits + row * vocabulary, vocabulary), sampling_rows[row]);
      tokens[sampling_rows[row].slot] = token == kNoToken ? fallback : token;
    });
  }

  void logprobs(const float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
                const int32_t* tokens, Logprobs* out) override {
    pool_.for_each(rows, [&](size_t row, int thread) {
      if (sampling_rows[row].logprob_count == 0) return;
      samplers_[thread].logprobs(
          std::span(logits + row * vocabulary, vocabulary), tokens[sampling_rows[row].slot],
          std::span(out[row].entries).first(sampling_rows[row].logprob_count));
    });
  }

  void accept(const ForwardBatch& batch, const int32_t* tokens, const int32_t* sampled,
              int32_t* accepted) override {
    for (int s = 0; s < batch.slice_count; ++s) {
      const int first = batch.slices[s].first_row;
      const int drafts = batch.slices[s].rows - 1;
      int count = 0;
      while (count < drafts && sampled[first + count] != kNoToken &&
             tokens[first + count + 1] == sampled[first + count]) {
        ++count;
      }
      accepted[s] = count;
    }
  }

  DraftOps& drafting() override { return *drafting_; }
  MoeOps& moe() override { return *moe_; }
  GemmaOps& gemma() override { return *this; }
  HyperOps& hyper() override { return *hyper_; }
  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }

 private:
  std::string isa_;
  const Kernels& kernels_;
  ThreadPool pool_;
  WeightArena arena_;
  Scratch projected_;
  RopeCache rope_;
  AttentionRunner attention_;
  std::vector<Sampler> samplers_;
  std::unique_ptr<DraftOps> drafting_ = make_draft_ops(*this, kernels_, pool_);
  std::unique_ptr<MoeOps> moe_ = make_moe_ops(kernels_, pool_, arena_);
  std::unique_ptr<HyperOps> hyper_ = make_hyper_ops(kernels_, pool_);
  std::unique_ptr<LatentOps> latent_ = make_latent_ops(*this, kernels_, pool_);
  std::unique_ptr<RecurrentOps> recurrent_ = make_recurrent_ops(kernels_, pool_);
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(Fault::Argument, "threads must be from 1 to ", kMaxThreads, ", not ", options.threads);
  }
  return std::make_unique<CpuBackend>(
      options.isa.empty() ? available_isas().front() : options.isa,
      options.threads > 0 ? options.threads : host::default_threads());
}

}  // namespace draftline::cpu
