// Memory, embed, normalize and tap
#include <algorithm>
#include <cmath>
#include <memory>

#include "checks.h"

namespace draftline::test {
namespace {

void test_allocate(const Device& device) {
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

void test_embed(const Device& device, DType type) {
  constexpr int kVocabulary = 75;
  const int width = type_info(type).block_values == 256 ? 512 : 96;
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

void test_normalize(const Device& device, int width, int rows, bool selected) {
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
      Port out;
    };
    const std::shared_ptr<State> s(new State{to_device(backend, x), to_device(backend, gains),
                                             to_device(backend, select), Port(backend, width)});
    return [&, s](int first, int count) {
      backend.normalize(s->x.data() + (selected ? 0 : first * width),
                        selected ? s->select.data() + first : nullptr, count,
                        {s->gains.data(), 1e-3F}, *s->out);
      return s->out.read(count);
    };
  });

  Floats chosen;
  for (const int32_t r : select) chosen.insert(chosen.end(), &x[r * width], &x[r * width] + width);
  Estimates wanted = exactly(chosen);
  normalize(wanted, gains, 1e-3F);
  expect_near("norm", got, wanted, width, 2 * device.epsilon());
}

// A product between the taps must not leave a stale quantized copy behind.
void test_tap(const Device& device) {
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
  Port port(backend, kWidth);

  backend.tap(right_device.data(), kRows, 64, 1, *port, 32);
  for (const float scale : {0.25F, -2.0F}) {
    backend.tap(left_device.data(), kRows, 32, scale, *port, 0);
    Floats scaled = left;
    for (float& value : scaled) value *= scale;
    const Floats joined = side_by_side({scaled, right}, kRows);
    expect_near("taps", port.read(kRows), exactly(joined), kWidth, device.epsilon());
    backend.project_logits(*port, *weight, 2, 1, 0, logits.data());
    backend.project_logits(*port, *weight, kRows, 1, 0, logits.data());
    expect_near("product", to_host(backend, logits, kRows * 16),
                product(device, matrix, joined, Input::Dense), 16, device.epsilon());
  }
}

}  // namespace

void add_row_cases(Cases& cases) {
  cases.insert(cases.end(),
               {{"allocate", test_allocate},
                {"tap", test_tap},
                {"normalize/32", [](const Device& d) { test_normalize(d, 32, 130, false); }},
                {"normalize/576", [](const Device& d) { test_normalize(d, 576, 35, false); }},
                {"normalize/select", [](const Device& d) { test_normalize(d, 160, 130, true); }}});
  for (const DType type : kSupportedTypes) {
    cases.push_back(
        {concat("embed/", type_info(type).name), [=](const Device& d) { test_embed(d, type); }});
  }
}

}  // namespace draftline::test
