// Tests the matmul ops: project_logits, project_residual and project_gated.
#include <algorithm>
#include <cmath>
#include <memory>

#include "checks.h"
#include "quant/blocks.h"

namespace draftline::test {
namespace {

constexpr int kRows = 130;
constexpr double kFloat = 0x1p-22;

RowOp logits_op(Backend& backend, const Matrix& matrix, const Floats& x, float scale = 1,
                float softcap = 0) {
  const std::shared_ptr<Weight> weight = matrix.load(backend);
  const auto in = std::make_shared<TestActivations>(backend, matrix.inputs);
  return [=, &backend, &x](int first, int count) {
    // A kernel that writes past an odd width would change the sentinels at the end.
    const size_t size = static_cast<size_t>(count) * weight->outputs;
    const Floats sentinels(size + 64, 12345);
    const auto logits = to_device(backend, sentinels);
    backend.project_logits(in->write(&x[first * weight->inputs], count), *weight, count, scale,
                           softcap, logits.data());
    Floats got = to_host(backend, logits, sentinels.size());
    expect(std::equal(got.begin() + size, got.end(), sentinels.begin()), "wrote past the logits");
    got.resize(size);
    return got;
  };
}

// `checked` of the dense rows are compared with the reference, which is slow.
void test_logits(const TestDevice& device, DType type, int outputs, int inputs, int rows,
                 int checked) {
  Random random(outputs + inputs);
  const Matrix matrix(type, outputs, inputs, random);

  const int stride = std::min(inputs, kMaxLogitRows);
  const int probe_count = outputs > 1000 ? 8 : stride;
  const Floats probes = random.probe_rows(probe_count, inputs, stride);
  expect_near("probes", logits_op(device.backend(), matrix, probes)(0, probe_count),
              matmul_reference(device, matrix, probes, Input::Probe), outputs, kFloat);

  const Floats x = random.dense_rows(rows, inputs);
  Floats got = expect_invariant(device, rows, [&](Backend& b) { return logits_op(b, matrix, x); });
  got.resize(checked * outputs);
  expect_near("dense rows", got,
              matmul_reference(device, matrix, std::span(x).first(checked * inputs), Input::Dense),
              outputs, kFloat);
}

// The largest codes against activations of one sign, where a narrow sum would overflow.
void test_extremes(const TestDevice& device, DType type) {
  constexpr int kInputs = 256;
  Random random(1);
  Floats x;
  for (const int period : {1, 2, 3, 4, 8, 16}) {
    for (const float sign : {1.0F, -1.0F}) {
      for (int i = 0; i < kInputs; ++i) x.push_back(i % period == 0 ? sign : 0);
      for (int i = 0; i < kInputs; ++i) x.push_back(i / 2 % period == 0 ? sign : 0);
    }
  }
  const int rows = static_cast<int>(x.size() / kInputs);
  for (const int fill : {0x00, 0x7f, 0x80, 0xff}) {
    const Matrix matrix(type, 3, kInputs, random, fill);
    const float largest = std::abs(std::ranges::max(matrix.values, {}, fabsf));
    Estimates wanted = matmul_reference(device, matrix, x, Input::Probe);
    for (size_t i = 0; i < wanted.size(); ++i) {  // here the rounding errors all have one sign
      const auto row = std::span(x).subspan(i / 3 * kInputs, kInputs);
      wanted[i].bound +=
          0.015 * largest * static_cast<double>(kInputs - std::ranges::count(row, 0));
    }
    expect_near(concat("bytes of ", fill), logits_op(device.backend(), matrix, x)(0, rows), wanted,
                3, kFloat);
  }
}

void test_softcap(const TestDevice& device) {
  constexpr int kOutputs = 77;
  Random random(2);
  const Matrix matrix(DType::F16, kOutputs, 64, random);
  const Floats x = random.dense_rows(20, 64);
  for (const float softcap : {0.0F, 3.0F}) {
    const Floats got = expect_invariant(
        device, 20, [&](Backend& b) { return logits_op(b, matrix, x, 2.5F, softcap); });
    Estimates wanted = matmul_reference(device, matrix, x, Input::Dense);
    for (auto& [value, bound] : wanted) {
      value = softcap > 0 ? softcap * std::tanh(2.5 * value / softcap) : 2.5 * value;
      bound = 2.5 * bound + softcap * 1e-6;
    }
    expect_near(concat("softcap ", softcap), got, wanted, kOutputs, kFloat);
  }
}

// Returns each row of x, then its norm.
void test_residual(const TestDevice& device, DType type, int outputs, int inputs, int rows,
                   bool accumulate, bool biased) {
  Random random(3);
  const Matrix matrix(type, outputs, inputs, random);
  const Floats in = random.dense_rows(rows, inputs);
  const Floats before = random.normals(rows * outputs);
  const Floats bias = random.normals(biased ? outputs : 0);
  const Floats gains = random.normals(outputs, 0.2F, 1);

  const Floats got = expect_invariant(device, rows, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> weight;
      Buffer<float> bias, gains, x;
      TestActivations in, out;
    };
    const std::shared_ptr<State> s(new State{matrix.load(backend), to_device(backend, bias),
                                             to_device(backend, gains), to_device(backend, before),
                                             TestActivations(backend, inputs),
                                             TestActivations(backend, outputs)});
    return [&, s](int first, int count) {
      backend.upload(s->x.data(), &before[first * outputs], sizeof(float) * count * outputs);
      backend.project_residual(s->in.write(&in[first * inputs], count),
                               {s->weight.get(), s->bias.data()}, count, accumulate, s->x.data(),
                               {s->gains.data(), 1e-5F}, *s->out);
      return side_by_side({to_host(backend, s->x, count * outputs), s->out.read(count)}, count);
    };
  });

  const Floats x = columns(got, 2 * outputs, 0, outputs);
  Estimates wanted = matmul_reference(device, matrix, in, Input::Dense, bias);
  for (size_t i = 0; i < wanted.size(); ++i) {
    wanted[i].bound += std::abs(wanted[i].value) * kFloat;
    if (accumulate) wanted[i].value += before[i];
  }
  expect_near("x", x, wanted, outputs, kFloat);
  Estimates normed = exactly(x);
  rms_norm(normed, gains, 1e-5F);
  expect_near("norm", columns(got, 2 * outputs, outputs, outputs), normed, outputs,
              2 * device.epsilon());
}

// `silu_error` is the absolute error allowed in SiLU itself, whose slope is at most 1.1.
Estimate swiglu(const Estimate& gate, const Estimate& up, double silu_error = 1e-6) {
  const double silu = gate.value / (1 + std::exp(-gate.value));
  const double silu_bound = 1.1 * gate.bound + silu_error;
  return {silu * up.value,
          std::abs(silu) * up.bound + silu_bound * (std::abs(up.value) + up.bound)};
}

void test_gated(const TestDevice& device, DType gate_type, DType up_type, int outputs, int inputs,
                bool biased) {
  Random random(4);
  const Matrix gate(gate_type, outputs, inputs, random);
  const Matrix up(up_type, outputs, inputs, random);
  const Floats gate_bias = random.normals(biased ? outputs : 0, 3);
  const Floats up_bias = random.normals(biased ? outputs : 0);
  constexpr int kProbes = 32;
  Floats in = random.probe_rows(kProbes, inputs, kProbes);
  const Floats dense = random.dense_rows(kRows - kProbes, inputs);
  in.insert(in.end(), dense.begin(), dense.end());

  const Floats got = expect_invariant(device, kRows, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> gate, up;
      Buffer<float> gate_bias, up_bias;
      TestActivations in, out;
    };
    const std::shared_ptr<State> s(
        new State{gate.load(backend), up.load(backend), to_device(backend, gate_bias),
                  to_device(backend, up_bias), TestActivations(backend, inputs),
                  TestActivations(backend, outputs)});
    return [&, s](int first, int count) {
      backend.project_gated(s->in.write(&in[first * inputs], count),
                            {s->gate.get(), s->gate_bias.data()}, {s->up.get(), s->up_bias.data()},
                            {}, count, *s->out);
      return s->out.read(count);
    };
  });

  Estimates wanted;
  for (const Input input : {Input::Probe, Input::Dense}) {
    const auto rows = input == Input::Probe ? std::span<const float>(in).first(kProbes * inputs)
                                            : std::span(dense);
    const Estimates gates = matmul_reference(device, gate, rows, input, gate_bias);
    const Estimates ups = matmul_reference(device, up, rows, input, up_bias);
    for (size_t i = 0; i < gates.size(); ++i) wanted.push_back(swiglu(gates[i], ups[i]));
  }
  expect_near("output", got, wanted, outputs, 4 * device.epsilon());
}

RowOp gated_op(Backend& backend, const Matrix& gate, const Matrix& up, const Floats& x,
               const GluActivation& gating = {}) {
  const std::shared_ptr<Weight> gate_weight = gate.load(backend), up_weight = up.load(backend);
  const auto in = std::make_shared<TestActivations>(backend, gate.inputs);
  const auto out = std::make_shared<TestActivations>(backend, gate.outputs);
  return [=, &backend, &x](int first, int count) {
    backend.project_gated(in->write(&x[first * gate_weight->inputs], count), {gate_weight.get()},
                          {up_weight.get()}, gating, count, **out);
    return out->read(count);
  };
}

// The normalized rows of project_residual.
Floats residual_norm(Backend& backend, const Matrix& matrix, const Floats& x, int rows) {
  const auto weight = matrix.load(backend);
  const auto gains = to_device(backend, Floats(matrix.outputs, 1));
  const Buffer<float> sums(backend, static_cast<size_t>(rows) * matrix.outputs);
  TestActivations in(backend, matrix.inputs), out(backend, matrix.outputs);
  backend.project_residual(in.write(x.data(), rows), {weight.get()}, rows, false, sums.data(),
                           {gains.data(), 1e-5F}, *out);
  return out.read(rows);
}

// Neither quantizing the activations nor an epilogue that saturates hides a NaN or an infinity.
void test_poison(const TestDevice& device, DType type) {
  constexpr int kFew = 20, kInputs = 512;
  Backend& backend = device.backend();
  Random random(6);
  const Matrix gate(type, 64, kInputs, random), up(type, 64, kInputs, random);
  const auto run = [&](const Floats& x) {
    return std::vector<std::pair<const char*, Floats>>{
        {"logits", logits_op(backend, gate, x)(0, kFew)},
        {"soft cap", logits_op(backend, gate, x, 1, 30)(0, kFew)},
        {"residual", residual_norm(backend, gate, x, kFew)},
        {"gated", gated_op(backend, gate, up, x)(0, kFew)},
        {"clamped gate", gated_op(backend, gate, up, x, {.limit = 7})(0, kFew)}};
  };
  Floats x = random.dense_rows(kFew, kInputs);
  const auto clean = run(x);
  for (const float poison : kPoisons) {
    for (int row = 0; row < kFew; row += 6) x[row * kInputs + 27 * row] = poison;
    const auto got = run(x);
    for (size_t op = 0; op < got.size(); ++op) {
      expect_poison_in(concat(got[op].first, " of ", poison), got[op].second, clean[op].second,
                       kFew, [](int row) { return row % 6 == 0; });
    }
  }
}

// A finite row whose squares overflow fp32 must not be normalized to zeros.
void test_norm_overflow(const TestDevice& device) {
  Random random(7);
  const Matrix matrix(DType::F16, 64, 64, random);
  Floats x = random.normals(3 * 64);
  const Floats clean = residual_norm(device.backend(), matrix, x, 3);
  x[64] = 0x1p80F;
  expect_poison_in("norm", residual_norm(device.backend(), matrix, x, 3), clean, 3,
                   [](int row) { return row == 1; });
}

// Neighbouring rows differ by up to 2^60, and each keeps its relative accuracy.
void test_range(const TestDevice& device, DType type) {
  constexpr int kExponents[] = {16, -16, 0, 30, -30};
  constexpr int kFew = 20, kInputs = 512, kOutputs = 96;
  Random random(8);
  const Matrix gate(type, kOutputs, kInputs, random), up(type, kOutputs, kInputs, random);
  std::vector<double> factors(kFew);
  for (int row = 0; row < kFew; ++row)
    factors[row] = std::ldexp(1.0, kExponents[row % std::size(kExponents)]);

  Floats x = random.dense_rows(kFew, kInputs);
  Floats roots = x;  // gate * up grows with the square of the input
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] *= static_cast<float>(factors[i / kInputs]);
    roots[i] *= static_cast<float>(std::sqrt(factors[i / kInputs]));
  }
  Floats got = expect_invariant(device, kFew, [&](Backend& b) { return logits_op(b, gate, x); });
  Estimates wanted = matmul_reference(device, gate, x, Input::Dense);
  unscale_rows(got, wanted, factors);
  expect_near("logits", got, wanted, kOutputs, kFloat);

  got = expect_invariant(device, kFew, [&](Backend& b) { return gated_op(b, gate, up, roots); });
  wanted = matmul_reference(device, gate, roots, Input::Dense);
  const Estimates ups = matmul_reference(device, up, roots, Input::Dense);
  for (size_t i = 0; i < wanted.size(); ++i) {
    wanted[i] = swiglu(wanted[i], ups[i], 1e-6 * std::sqrt(factors[i / kOutputs]));
  }
  unscale_rows(got, wanted, factors);
  expect_near("gated", got, wanted, kOutputs, 4 * device.epsilon());
}

// On sm_90a, matmuls this large go to warpgroups. Eight rows at a time never do. 129 rows make two
// blocks of rows, each of which adds up its own splits. A brief run compares only the first eight.
void test_many_rows(const TestDevice& device, DType type, DType other) {
  constexpr int kOutputs = 4000, kInputs = 1280, kFew = 8;
  Random random(5);
  Backend& backend = device.backend();
  const auto first = Matrix(type, kOutputs, kInputs, random).load(backend);
  const auto second = Matrix(other, kOutputs, kInputs, random).load(backend);
  const Floats in = random.dense_rows(kMaxRows, kInputs);
  const auto bias = to_device(backend, random.normals(kOutputs));
  const auto gains = to_device(backend, Floats(kOutputs, 1));
  const auto x = to_device(backend, Floats(size_t{kMaxRows} * kOutputs));
  TestActivations rows(backend, kInputs), gated(backend, kOutputs), normed(backend, kOutputs);
  const auto run = [&](int start, int count) {
    const Activations& own = rows.write(&in[start * kInputs], count);
    backend.project_gated(own, {first.get(), bias.data()}, {second.get()}, {}, count, *gated);
    backend.project_residual(own, {first.get(), bias.data()}, count, false, x.data(),
                             {gains.data(), 1e-5F}, *normed);
    return side_by_side({gated.read(count), to_host(backend, x, count * kOutputs)}, count);
  };
  Floats wanted;
  for (int start = 0; start < (device.brief ? kFew : kMaxRows); start += kFew) {
    const Floats some = run(start, kFew);
    wanted.insert(wanted.end(), some.begin(), some.end());
  }
  for (const int count :
       device.brief ? std::vector{29, 59, 129} : std::vector{29, 59, 107, 129, kMaxRows}) {
    const Floats got = run(0, count);
    const size_t compared = std::min(got.size(), wanted.size());
    expect_same_bits(concat(count, " rows against ", kFew, " at a time"),
                     std::span(got).first(compared), std::span(wanted).first(compared),
                     2 * kOutputs);
  }
}

}  // namespace

void add_matmul_cases(Cases& cases, bool cuda) {
  using enum DType;
  for (const DType type : kSupportedTypes) {
    const std::string_view name = type_info(type).name;
    const int block = std::max(type_info(type).block_values, kGroup);
    struct Shape {
      int outputs, inputs, rows;
    };
    for (const auto& shape : {Shape{1, block, 9}, Shape{131, round_up(576, block), kMaxLogitRows},
                              Shape{37, 4096, 18}}) {
      cases.push_back({concat("logits/", name, '/', shape.outputs, 'x', shape.inputs),
                       [=](const TestDevice& d) {
                         test_logits(d, type, shape.outputs, shape.inputs, shape.rows, shape.rows);
                       }});
    }
    if (cuda) {
      const DType other = type == Q5_K ? Q6_K : type;
      cases.push_back({concat("many-rows/", name),
                       [=](const TestDevice& d) { test_many_rows(d, type, other); }});
    }
    if (!is_float(type)) {
      cases.push_back(
          {concat("extremes/", name), [=](const TestDevice& d) { test_extremes(d, type); }});
    }
    cases.push_back(
        {concat("poison/matmul/", name), [=](const TestDevice& d) { test_poison(d, type); }});
    cases.push_back(
        {concat("range/matmul/", name), [=](const TestDevice& d) { test_range(d, type); }});
    cases.push_back({concat("residual/", name), [=](const TestDevice& d) {
                       test_residual(d, type, 96, round_up(288, block), kRows, true, false);
                     }});
    cases.push_back({concat("gated/", name), [=](const TestDevice& d) {
                       test_gated(d, type, type, 96, round_up(160, block), false);
                     }});
  }
  cases.insert(
      cases.end(),
      {{"logits/large", [](const TestDevice& d) { test_logits(d, Q4_K, 4096, 2048, 17, 2); }},
       {"logits/wide", [](const TestDevice& d) { test_logits(d, Q5_0, 26001, 64, 34, 2); }},
       {"logits/softcap", test_softcap},
       {"poison/norm-overflow", test_norm_overflow},
       {"residual/bias",
        [](const TestDevice& d) { test_residual(d, Q4_0, 576, 64, 20, true, true); }},
       {"residual/replace",
        [](const TestDevice& d) { test_residual(d, Q6_K, 32, 512, 20, false, true); }},
       {"residual/most-rows",
        [](const TestDevice& d) { test_residual(d, Q8_0, 64, 1536, kMaxRows, true, false); }},
       {"gated/bias", [](const TestDevice& d) { test_gated(d, Q8_0, Q8_0, 32, 576, true); }},
       {"gated/Q4_K+Q6_K", [](const TestDevice& d) { test_gated(d, Q4_K, Q6_K, 160, 512, true); }},
       {"gated/IQ2_XXS+IQ3_S",
        [](const TestDevice& d) { test_gated(d, IQ2_XXS, IQ3_S, 160, 512, true); }},
       {"gated/IQ2_S+IQ1_M",
        [](const TestDevice& d) { test_gated(d, IQ2_S, IQ1_M, 96, 512, false); }},
       {"gated/F16+Q5_0", [](const TestDevice& d) { test_gated(d, F16, Q5_0, 64, 96, false); }}});
}

}  // namespace draftline::test
