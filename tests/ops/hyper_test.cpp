// Tests DeepSeek-V4's hyper-connection op.
#include "ops/hyper.h"

#include <array>
#include <cmath>

#include "checks.h"

namespace draftline::test {
namespace {

constexpr int kMixingFloats = sizeof(MixingWeights) / sizeof(float);
constexpr float kEpsilon = 1e-3F;  // large enough to be missed

enum class Source { Embedding, Values, Matmul };

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

void add_mixing_weights(const std::vector<double>& logits, int iterations, Estimates& wanted) {
  std::array<double, 16> a{};
  for (int i = 0; i < 16; ++i) a[i] = std::exp(logits[8 + i]);
  const auto divide = [&](int along, int across, double epsilon) {
    for (int line = 0; line < 4; ++line) {
      double sum = epsilon;
      for (int i = 0; i < 4; ++i) sum += a[line * across + i * along];
      for (int i = 0; i < 4; ++i) a[line * across + i * along] /= sum;
    }
  };
  divide(1, 4, 0);
  for (double& each : a) each += kEpsilon;
  for (int round = 0; round < iterations; ++round) {
    if (round > 0) divide(1, 4, kEpsilon);
    divide(4, 1, kEpsilon);
  }
  for (int i = 4; i < 8; ++i) wanted.push_back({2 * logistic(logits[i]), 2e-5});
  for (const double each : a) wanted.push_back({each, 2e-5});
}

void test_connect(const TestDevice& device, int width, int rows, int iterations, Source source) {
  constexpr int kInner = 1056;
  const int all = kStreams * width, count = iterations > 0 ? kHyperLogits : kStreams;
  Random random(1);
  const Floats x = random.normals(rows * all, 3), y = random.normals(rows * width);
  const Floats mixing = random.normals(rows * kMixingFloats, 0.5F);
  const Floats weights = random.normals(count * all, 1 / std::sqrt(all));
  const Floats scales{0.7F, 1.3F, 2.1F}, base = random.normals(count);
  const Floats norm = random.normals(width, 0.2F, 1), inner = random.normals(rows * kInner);
  const Matrix down(DType::F16, source == Source::Matmul ? width : 32, kInner, random);

  const Floats got = expect_invariant(device, rows, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> down;
      Buffer<float> weights, scales, base, norm, x, mixing, y, input, work;
      TestActivations inner, out;
    };
    const auto put = [&](const Floats& values) { return to_device(backend, values); };
    const std::shared_ptr<State> s(new State{
        down.load(backend), put(weights), put(scales), put(base), put(norm), put(x), put(mixing),
        put(y), put(y), put(y), TestActivations(backend, kInner), TestActivations(backend, width)});
    return [&, s](int first, int n) {
      backend.upload(s->x.data(), &x[first * all], sizeof(float) * n * all);
      backend.upload(s->y.data(), &y[first * width], sizeof(float) * n * width);
      backend.upload(s->mixing.data(), &mixing[first * kMixingFloats], sizeof(MixingWeights) * n);
      const SublayerOutput output =
          source == Source::Matmul
              ? SublayerOutput{.in = &s->inner.write(&inner[first * kInner], n),
                               .weight = s->down.get()}
              : SublayerOutput{.values = s->y.data(), .embedding = source == Source::Embedding};
      backend.hyper().connect(output,
                              {s->x.data(), reinterpret_cast<MixingWeights*>(s->mixing.data()),
                               s->input.data(), s->work.data()},
                              {s->weights.data(),
                               s->scales.data(),
                               s->base.data(),
                               iterations,
                               kEpsilon,
                               {s->norm.data(), 0.1F}},
                              n, *s->out, s->y.data());
      return side_by_side({to_host(backend, s->x, n * all), to_host(backend, s->y, n * width),
                           to_host(backend, s->input, n * width), s->out.read(n),
                           to_host(backend, s->mixing, n * kMixingFloats)},
                          n);
    };
  });
  const auto part = [&](int first, int size) {
    return columns(got, all + 3 * width + kMixingFloats, first, size);
  };

  const Estimates result =
      source == Source::Matmul ? matmul_reference(device, down, inner, Input::Dense) : exactly(y);
  Estimates streams;
  for (int i = 0; i < rows * all; ++i) {
    const int row = i / all, to = i % all / width, column = i % width;
    const float* mixing_weights = &mixing[row * kMixingFloats];
    const double gain = source == Source::Embedding ? 1 : mixing_weights[to];
    const auto [value, bound] = result[row * width + column];
    streams.push_back({gain * value, std::abs(gain) * bound + 1e-5});
    for (int from = 0; from < kStreams && source != Source::Embedding; ++from) {
      streams.back().value +=
          double{mixing_weights[4 + 4 * from + to]} * x[row * all + from * width + column];
    }
  }
  const Floats moved = part(0, all);
  expect_near("streams", moved, streams, all, 0);

  Estimates mean, input, next;
  for (int row = 0; row < rows; ++row) {
    const float* own = &moved[row * all];
    double squares = 0;
    for (int i = 0; i < all; ++i) squares += double{own[i]} * own[i];
    std::vector<double> logits(count);
    for (int k = 0; k < count; ++k) {
      for (int i = 0; i < all; ++i) logits[k] += double{weights[k * all + i]} * own[i];
      logits[k] = logits[k] / std::sqrt(squares / all + 0.1) * scales[std::min(k / 4, 2)] + base[k];
    }
    if (iterations > 0) add_mixing_weights(logits, iterations, next);
    for (int column = 0; column < width; ++column) {
      mean.push_back({0, 1e-5}), input.push_back({0, 1e-4});
      for (int stream = 0; stream < kStreams; ++stream) {
        mean.back().value += own[stream * width + column] / 4.0;
        input.back().value += (logistic(logits[stream]) + kEpsilon) * own[stream * width + column];
      }
    }
  }
  expect_near("mean", part(all, width), mean, width, 0);
  expect_near("input", part(all + width, width), input, width, 0);
  rms_norm(input, norm, 0.1);
  expect_near("normed input", part(all + 2 * width, width), input, width, device.epsilon());
  expect_near("transfer", part(all + 3 * width, kMixingFloats),
              iterations > 0 ? next : exactly(mixing), kMixingFloats, 0);
}

// A poisoned sublayer output stays in its own row.
void test_poison(const TestDevice& device) {
  constexpr int kRows = 6, kWidth = 64, kAll = kStreams * kWidth;
  Backend& backend = device.backend();
  Random random(2);
  const Floats x = random.normals(kRows * kAll), mixing = random.normals(kRows * kMixingFloats);
  const auto weights = to_device(backend, random.normals(kHyperLogits * kAll, 0.1F));
  const auto ones = to_device(backend, Floats(kWidth, 1));
  const auto run = [&](const Floats& values) {
    const auto y = to_device(backend, values), streams = to_device(backend, x),
               own_mixing = to_device(backend, mixing);
    const Buffer<float> input(backend, values.size()), work(backend, values.size());
    TestActivations out(backend, kWidth);
    backend.hyper().connect(
        {.values = y.data()},
        {streams.data(), reinterpret_cast<MixingWeights*>(own_mixing.data()), input.data(),
         work.data()},
        {weights.data(), ones.data(), ones.data(), 3, kEpsilon, {ones.data(), kEpsilon}}, kRows,
        *out, nullptr);
    return out.read(kRows);
  };
  Floats y = random.normals(kRows * kWidth);
  const Floats clean = run(y);
  for (const float poison : kPoisons) {
    y[2 * kWidth + 9] = poison;
    expect_poison_in(concat(poison), run(y), clean, kRows, [](int row) { return row == 2; });
  }
}

}  // namespace

void add_hyper_cases(Cases& cases) {
  cases.push_back({"poison/hyper", test_poison});
  const auto add = [&](const char* name, int width, int rows, int iterations, Source source) {
    cases.push_back({concat("hyper/", name), [=](const TestDevice& device) {
                       test_connect(device, width, rows, iterations, source);
                     }});
  };
  add("embedding", 32, 10, 1, Source::Embedding);
  add("matmul_reference", 160, 43, 20, Source::Matmul);
  add("head", 544, 10, 0, Source::Values);
  add("wide", 4128, 2, 2, Source::Values);
}

}  // namespace draftline::test
