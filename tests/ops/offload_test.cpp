// Tests that weights in host memory give the bits of resident ones.
#include <deque>
#include <memory>

#include "moe_layers.h"

namespace draftline::test {
namespace {

using namespace moe;
using enum DType;

constexpr int kLayers = 3;

// Passes of these sizes hit, evict, scan and, given enough slots, prefetch.
void test_expert_cache(const TestDevice& device, Spec spec, int slots) {
  Backend& backend = device.backend();
  SharedCache shared{kLayers, slots};
  std::deque<Problem> problems;
  std::deque<Runner> resident, offloaded;
  for (spec.layer = 0; spec.layer < kLayers; ++spec.layer) {
    resident.emplace_back(backend, problems.emplace_back(spec));
    offloaded.emplace_back(backend, problems.back(), &shared);
  }
  // Returns the pass's misses.
  const auto pass = [&](int first, int rows) {
    const int64_t before = shared.cache->reads().misses;
    for (int layer = 0; layer < kLayers; ++layer) {
      const Floats got = offloaded[layer](first, rows);
      expect_same_bits(concat(rows, " rows from ", first, " in layer ", layer), got,
                       resident[layer](first, rows), spec.width);
    }
    return shared.cache->reads().misses - before;
  };
  expect(pass(0, 1) == kLayers * spec.top_k, "an empty cache did not miss each expert once");
  expect(pass(0, 1) == 0, "a repeated row missed");
  for (const int rows : {1, 3, 9, spec.rows, 2, spec.rows}) pass(spec.rows - rows, rows);
  expect(shared.cache->reads().misses > slots, "nothing was evicted");
}

// Matmuls in a row stream their weights through the same two buffers.
void test_streaming(const TestDevice& device) {
  constexpr int kRows = 20, kInputs = 512;
  Backend& backend = device.backend();
  Random random(1);
  const Floats x = random.dense_rows(kRows, kInputs);
  TestActivations in(backend, kInputs);
  in.write(x.data(), kRows);
  struct Product {
    std::unique_ptr<Weight> weight;
    Buffer<float> logits;
  };
  std::vector<Product> products[2];  // resident, offloaded
  int outputs = 0;
  for (const DType type : {Q4_K, F16, Q6_K, IQ2_XXS, Q8_0}) {
    const Matrix matrix(type, outputs += 100, kInputs, random);
    for (const bool offloaded : {false, true}) {
      products[offloaded].push_back(
          {offloaded ? backend.offloading()->load_to_host(matrix.tensor()) : matrix.load(backend),
           Buffer<float>(backend, size_t{kRows} * outputs)});
    }
  }
  for (const auto& list : products) {
    for (const auto& [weight, logits] : list)
      backend.project_logits(*in, *weight, kRows, 1, 0, logits.data());
  }
  for (size_t i = 0; i < products[0].size(); ++i) {
    const size_t width = products[0][i].weight->outputs;
    expect_same_bits(concat("matrix ", i), to_host(backend, products[1][i].logits, kRows * width),
                     to_host(backend, products[0][i].logits, kRows * width), width);
  }
}

}  // namespace

void add_offload_cases(Cases& cases) {
  for (const bool fused : {false, true}) {
    const Spec spec{.rows = 130,
                    .width = 256,
                    .expert_width = 160,
                    .types = {Q4_K, Q4_K, Q8_0},
                    .fused = fused};
    for (const int slots : {spec.experts, 2 * spec.experts + 1}) {
      cases.push_back({concat("offload/experts/", fused ? "fused/" : "apart/", slots),
                       [=](const TestDevice& d) { test_expert_cache(d, spec, slots); }});
    }
  }
  cases.push_back({"offload/streaming", test_streaming});
}

}  // namespace draftline::test
