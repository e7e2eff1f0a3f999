// Tests device memory, and the ops that pass over whole rows.
#include <algorithm>
#include <cmath>
#include <memory>
#include <numbers>

#include "checks.h"
#include "ops/gemma.h"

namespace draftline::test {
namespace {

constexpr float kEpsilon = 1e-3F;

// Reads activations that are too wide for an identity matrix, as sums of every 64th column.
class Folder {
 public:
  static constexpr int kSums = 64;

  explicit Folder(int width) : matrix_(kSums, width, ones(width)) {}

  // Returns a function that reads that many rows of `in`.
  auto reader(Backend& backend) const {
    const std::shared_ptr<Weight> weight = matrix_.load(backend);
    const auto sums = std::make_shared<Buffer<float>>(backend, kMaxLogitRows * kSums);
    return [=, &backend](const Activations& in, int rows) {
      backend.project_logits(in, *weight, rows, 1, 0, sums->data());
      return to_host(backend, *sums, rows * kSums);
    };
  }

  void expect_norm_of(const TestDevice& device, const Floats& got, const Floats& x,
                      const Floats& gains) const {
    Estimates normed = exactly(x);
    rms_norm(normed, gains, kEpsilon);
    Estimates sums(got.size());
    for (size_t i = 0; i < normed.size(); ++i) {
      Estimate& sum = sums[i / gains.size() * kSums + i % gains.size() % kSums];
      sum.value += normed[i].value;
      sum.bound += normed[i].bound + 2 * device.epsilon() * std::abs(normed[i].value);
    }
    expect_near("sums of the norm", got, sums, kSums, device.epsilon());
  }

 private:
  static Floats ones(int width) {
    Floats values(static_cast<size_t>(kSums) * width);
    for (int i = 0; i < width; ++i) values[i % kSums * width + i] = 1;
    return values;
  }

  Matrix matrix_;
};

// x += y
void add(Estimates& x, const Estimates& y) {
  for (size_t i = 0; i < x.size(); ++i) {
    const double rounding = 0x1p-22 * (std::abs(x[i].value) + std::abs(y[i].value));
    x[i] = {x[i].value + y[i].value, x[i].bound + y[i].bound + rounding};
  }
}

void test_allocate(const TestDevice& device) {
  Backend& backend = device.backend();
  for (const size_t count : {1, 1000, 1000, 300'000, 300'000}) {  // twice, to meet reused memory
    const Buffer<int32_t> buffer(backend, count);
    expect(reinterpret_cast<uintptr_t>(buffer.data()) % 64 == 0, "misaligned");
    expect(to_host(backend, buffer, count) == std::vector<int32_t>(count), "not zero-filled");
    const std::vector<int32_t> sevens(count, 7);
    backend.upload(buffer.data(), sevens.data(), count * sizeof(int32_t));
    expect(to_host(backend, buffer, count) == sevens, "the upload did not come back");
  }
}

void test_embed(const TestDevice& device, DType type) {
  constexpr int kVocabulary = 75;
  const int width =
      type_info(type).block_values == 256 ? 512 : round_up(96, type_info(type).block_values);
  Random random(1);
  const Matrix table(type, kVocabulary, width, random);
  std::vector<int32_t> tokens(kVocabulary);
  for (int i = 0; i < kVocabulary; ++i) tokens[i] = i * 7 % kVocabulary;

  const Floats got = expect_invariant(device, kVocabulary, [&](Backend& backend) -> RowOp {
    const std::shared_ptr<Weight> weight = table.load(backend);
    const auto ids = std::make_shared<Buffer<int32_t>>(to_device(backend, tokens));
    const auto x = std::make_shared<Buffer<float>>(backend, table.values.size());
    return [=, &backend](int first, int count) {
      backend.embed(*weight, ids->data() + first, count, 1.5F, x->data());
      return to_host(backend, *x, count * width);
    };
  });

  Estimates wanted;
  for (const int32_t token : tokens) {
    const auto row = std::span(table.values).subspan(token * width, width);
    const double bound = 3 * device.epsilon() * std::abs(std::ranges::max(row, {}, fabsf));
    for (const float value : row) wanted.push_back({1.5 * value, bound});
  }
  expect_near("x", got, wanted, width, device.epsilon());
}

void test_rms_norm_floats(const TestDevice& device, int width) {
  Random random(2);
  const Floats x = random.dense_rows(3, width), gains = random.normals(width, 0.5F, 1);
  Backend& backend = device.backend();
  const auto rows = to_device(backend, x), weights = to_device(backend, gains);
  const auto select = to_device(backend, std::vector<int32_t>{2, 0});
  const Buffer<float> out(backend, 2 * width);
  backend.rms_norm_floats(rows.data(), select.data(), 2, width, {weights.data(), 1e-3F},
                          out.data());

  Floats chosen(x.end() - width, x.end());
  chosen.insert(chosen.end(), x.begin(), x.begin() + width);
  Estimates wanted = exactly(chosen);
  rms_norm(wanted, gains, 1e-3F);
  expect_near("norm", to_host(backend, out, 2 * width), wanted, width, 0x1p-21);
}

void test_rms_norm(const TestDevice& device, int width, int rows, bool selected) {
  Random random(2);
  Floats x = random.dense_rows(rows, width);
  std::fill_n(x.begin(), width, 0);
  const Floats gains = random.normals(width, 0.5F, 1);
  std::vector<int32_t> select(rows);
  for (int r = 0; r < rows; ++r) select[r] = selected ? random.below(rows) : r;

  const Floats got = expect_invariant(device, rows, [&](Backend& backend) -> RowOp {
    struct State {
      Buffer<float> x, gains;
      Buffer<int32_t> select;
      TestActivations out;
    };
    const std::shared_ptr<State> s(new State{to_device(backend, x), to_device(backend, gains),
                                             to_device(backend, select),
                                             TestActivations(backend, width)});
    return [&, s](int first, int count) {
      backend.rms_norm(s->x.data() + (selected ? 0 : first * width),
                       selected ? s->select.data() + first : nullptr, count,
                       {s->gains.data(), 1e-3F}, *s->out);
      return s->out.read(count);
    };
  });

  Floats chosen;
  for (const int32_t r : select) chosen.insert(chosen.end(), &x[r * width], &x[r * width] + width);
  Estimates wanted = exactly(chosen);
  rms_norm(wanted, gains, 1e-3F);
  expect_near("norm", got, wanted, width, 2 * device.epsilon());
}

void test_gather(const TestDevice& device) {
  constexpr int kWidth = 96;
  Backend& backend = device.backend();
  const Floats x = Random(4).normals(3 * kWidth);
  const auto rows = to_device(backend, x);
  const auto select = to_device(backend, std::vector<int32_t>{1, 2});
  TestActivations out(backend, kWidth);
  backend.rms_norm(rows.data(), select.data(), 2, {}, *out);
  expect_near("rows", out.read(2), exactly({x.begin() + kWidth, x.end()}), kWidth,
              device.epsilon());
}

enum class Joint { Residual, SandwichNorm, Parallel };

// The ways to add a matmul to the stream, at widths that take each of CUDA's kernels.
void test_joint(const TestDevice& device, Joint joint, int width, int inputs) {
  constexpr int kRows = 10;
  constexpr float kScale = 0.7F;
  Random random(5);
  const Matrix matrix(DType::F16, width, inputs, random);
  const Floats in = random.dense_rows(kRows, inputs);
  const Floats before = random.normals(kRows * width);
  const Floats parallel = random.dense_rows(kRows, width);
  const Floats all_gains = random.normals(4 * width, 0.3F, 1);
  enum { kNext, kPost, kOwn, kParallel };
  const auto gains = [&](int which) { return columns(all_gains, 4 * width, which * width, width); };
  const Folder folder(width);

  const Floats got = expect_invariant(device, kRows, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> weight;
      Buffer<float> gains, x, parallel;
      TestActivations in;
      std::unique_ptr<Activations> out;
    };
    const std::shared_ptr<State> s(
        new State{matrix.load(backend), to_device(backend, all_gains), to_device(backend, before),
                  to_device(backend, parallel), TestActivations(backend, inputs),
                  backend.activations(width, kMaxRows)});
    return [&, s, read = folder.reader(backend)](int first, int count) {
      const auto norm = [&](int which) {
        return RmsNorm{s->gains.data() + which * width, kEpsilon};
      };
      backend.upload(s->x.data(), &before[first * width], sizeof(float) * count * width);
      const Activations& rows = s->in.write(&in[first * inputs], count);
      if (joint == Joint::Residual) {
        backend.project_residual(rows, {s->weight.get()}, count, true, s->x.data(), norm(kNext),
                                 *s->out);
      } else {
        const float* beside =
            joint == Joint::Parallel ? s->parallel.data() + first * width : nullptr;
        backend.gemma().project_sandwich(rows, {s->weight.get()}, count,
                                         {norm(kPost), kScale, beside, norm(kOwn), norm(kParallel)},
                                         s->x.data(), norm(kNext), *s->out);
      }
      return side_by_side({to_host(backend, s->x, count * width), read(*s->out, count)}, count);
    };
  });

  Estimates wanted = matmul_reference(device, matrix, in, Input::Dense);
  if (joint == Joint::Parallel) {
    Estimates beside = exactly(parallel);
    rms_norm(beside, gains(kParallel), kEpsilon);
    rms_norm(wanted, gains(kOwn), kEpsilon);
    add(wanted, beside);
  }
  if (joint != Joint::Residual) rms_norm(wanted, gains(kPost), kEpsilon);
  add(wanted, exactly(before));
  for (Estimate& each : wanted) each.value *= joint == Joint::Residual ? 1 : kScale;
  const Floats x = columns(got, width + Folder::kSums, 0, width);
  expect_near("x", x, wanted, width, 0x1p-22);
  folder.expect_norm_of(device, columns(got, width + Folder::kSums, width, Folder::kSums), x,
                        gains(kNext));
}

// The middle one of three layers.
void test_layer_input(const TestDevice& device, int size, int inputs) {
  constexpr int kRows = 20;
  constexpr float kScale = 0.5F;
  const int stride = 3 * size;
  Random random(6);
  const Matrix gate(DType::F16, size, inputs, random);
  const Floats in = random.normals(kRows * inputs);
  const Floats projected = random.dense_rows(kRows, stride);
  const Floats embedded = random.normals(kRows * stride);
  const Floats gains = random.normals(size, 0.3F, 1);

  const Floats got = expect_invariant(device, kRows, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> gate;
      Buffer<float> projected, embedded, gains;
      TestActivations in, out;
    };
    const std::shared_ptr<State> s(
        new State{gate.load(backend), to_device(backend, projected), to_device(backend, embedded),
                  to_device(backend, gains), TestActivations(backend, inputs),
                  TestActivations(backend, size)});
    return [&, s](int first, int count) {
      const int at = first * stride + size;
      backend.gemma().gate_per_layer_embedding(
          s->in.write(&in[first * inputs], count), *s->gate, kScale,
          {s->projected.data() + at, {s->gains.data(), kEpsilon}, s->embedded.data() + at, stride},
          count, *s->out);
      return s->out.read(count);
    };
  });

  Estimates wanted = exactly(columns(projected, stride, size, size));
  rms_norm(wanted, gains, kEpsilon);
  add(wanted, exactly(columns(embedded, stride, size, size)));
  const Estimates gates = matmul_reference(device, gate, in, Input::Dense);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const double g = kScale * gates[i].value;
    const double gelu =
        g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g)));
    const double error = 1.2 * kScale * gates[i].bound + 1e-6 * std::abs(g);
    auto& [value, bound] = wanted[i];
    bound = bound * std::abs(gelu) + error * std::abs(value);
    value *= gelu;
  }
  expect_near("gated", got, wanted, size, 2 * device.epsilon());
}

void test_suppress(const TestDevice& device) {
  constexpr int kRows = 3;
  constexpr int kVocabulary = 1001;
  Backend& backend = device.backend();
  Floats logits = Random(7).normals(kRows * kVocabulary);
  std::vector<int32_t> tokens;
  for (int token = 0; token < kVocabulary; token += 5) tokens.push_back(token);
  const auto on_device = to_device(backend, logits);
  const auto ids = to_device(backend, tokens);
  backend.suppress(on_device.data(), kRows - 1, kVocabulary, ids.data(),
                   static_cast<int>(tokens.size()));
  for (const int32_t token : tokens) logits[token] = logits[kVocabulary + token] = -INFINITY;
  expect_same_bits("logits", to_host(backend, on_device, logits.size()), logits, kVocabulary);
}

// A matmul between two stores must not leave a stale quantized copy behind.
void test_store_activations(const TestDevice& device) {
  constexpr int kRows = 19;
  constexpr int kWidth = 96;
  Backend& backend = device.backend();
  Random random(3);
  const Floats left = random.dense_rows(kRows, 32);
  const Floats right = random.dense_rows(kRows, 64);
  const auto left_device = to_device(backend, left);
  const auto right_device = to_device(backend, right);
  const Matrix matrix(DType::Q4_0, 16, kWidth, random);
  const auto weight = matrix.load(backend);
  const Buffer<float> logits(backend, kRows * 16);
  TestActivations port(backend, kWidth);

  backend.store_activations(right_device.data(), kRows, 64, 1, *port, 32);
  for (const float scale : {0.25F, -2.0F}) {
    backend.store_activations(left_device.data(), kRows, 32, scale, *port, 0);
    Floats scaled = left;
    for (float& value : scaled) value *= scale;
    const Floats joined = side_by_side({scaled, right}, kRows);
    expect_near("stored", port.read(kRows), exactly(joined), kWidth, device.epsilon());
    backend.project_logits(*port, *weight, 2, 1, 0, logits.data());
    backend.project_logits(*port, *weight, kRows, 1, 0, logits.data());
    expect_near("matmul_reference", to_host(backend, logits, kRows * 16),
                matmul_reference(device, matrix, joined, Input::Dense), 16, device.epsilon());
  }
}

void test_project_residual_aux(const TestDevice& device, int width) {
  constexpr int kRows = 19, kInputs = 288, kColumn = 96, kOutputs = 16;
  constexpr float kScale = 0.25F;
  Backend& backend = device.backend();
  Random random(4);
  const auto weight = Matrix(DType::Q8_0, width, kInputs, random).load(backend);
  const auto gains = to_device(backend, random.normals(width, 0.5F, 1));
  const Floats start = random.dense_rows(kRows, width);
  TestActivations in(backend, kInputs);
  in.write(random.dense_rows(kRows, kInputs).data(), kRows);
  const auto read_norm = Folder(width).reader(backend);
  const auto mixer = Matrix(DType::F16, kOutputs, kColumn + width, random).load(backend);

  const auto run = [&](bool together) {
    const auto x = to_device(backend, start);
    const auto normed = backend.activations(width, kMaxRows),
               aux = backend.activations(kColumn + width, kMaxRows);
    const RmsNorm norm{gains.data(), kEpsilon};
    backend.store_activations(x.data(), kRows, kColumn, 1, *aux, 0);
    if (together) {
      backend.project_residual_aux(*in, {weight.get()}, kRows, x.data(), norm, *normed,
                                   {aux.get(), kColumn, kScale});
    } else {
      backend.project_residual(*in, {weight.get()}, kRows, true, x.data(), norm, *normed);
      backend.store_activations(x.data(), kRows, width, kScale, *aux, kColumn);
    }
    const Buffer<float> mixed(backend, kRows * kOutputs);
    backend.project_logits(*aux, *mixer, kRows, 1, 0, mixed.data());
    return side_by_side({to_host(backend, mixed, kRows * kOutputs), read_norm(*normed, kRows),
                         to_host(backend, x, start.size())},
                        kRows);
  };
  expect_same_bits("one op against two", run(true), run(false), kOutputs + Folder::kSums + width);
}

}  // namespace

void add_row_cases(Cases& cases) {
  cases.insert(
      cases.end(),
      {{"allocate", test_allocate},
       {"store_activations", test_store_activations},
       {"suppress", test_suppress},
       {"layer-input/32", [](const TestDevice& d) { test_layer_input(d, 32, 96); }},
       {"layer-input/256", [](const TestDevice& d) { test_layer_input(d, 256, 1536); }},
       {"normalize/no-weight", test_gather},
       {"normalize/32", [](const TestDevice& d) { test_rms_norm(d, 32, 130, false); }},
       {"normalize/576", [](const TestDevice& d) { test_rms_norm(d, 576, 35, false); }},
       {"normalize/floats",
        [](const TestDevice& d) {
          for (const int width : {160, 5120}) test_rms_norm_floats(d, width);
        }},
       {"normalize/select", [](const TestDevice& d) { test_rms_norm(d, 160, 130, true); }}});
  const auto add_joints = [&](const char* name, Joint joint, std::initializer_list<int> widths) {
    for (const int width : widths) {
      // Enough inputs for several splits, without a large matrix.
      const int inputs = width < 1024 ? 1536 : 288;
      cases.push_back({concat("joint/", name, "-", width),
                       [=](const TestDevice& d) { test_joint(d, joint, width, inputs); }});
    }
  };
  // CUDA has several kernels for these widths, and the row count chooses between them.
  for (const int width : {1568, 3104, 7968}) {
    cases.push_back({concat("normalize/", width),
                     [=](const TestDevice& d) { test_rms_norm(d, width, 140, false); }});
  }
  add_joints("residual", Joint::Residual, {4096, 5120, 8224});
  for (const int width : {576, 5120, 8224}) {
    cases.push_back({concat("joint/aux-", width),
                     [=](const TestDevice& d) { test_project_residual_aux(d, width); }});
  }
  add_joints("sandwich", Joint::SandwichNorm, {96, 3072, 5376});
  add_joints("parallel", Joint::Parallel, {96, 2816, 3104});
  for (const DType type : kSupportedTypes) {
    cases.push_back({concat("embed/", type_info(type).name),
                     [=](const TestDevice& d) { test_embed(d, type); }});
  }
}

}  // namespace draftline::test
