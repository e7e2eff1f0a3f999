// Tests the mixture-of-experts ops.
#include <algorithm>
#include <cmath>
#include <memory>

#include "moe_layers.h"
#include "quant/blocks.h"

namespace draftline::test {
namespace {

using namespace moe;
using enum DType;

void test_moe(const TestDevice& device, const Spec& spec) {
  const Problem problem(spec);
  const int width = spec.width;
  Floats got = expect_invariant(device, spec.rows, [&](Backend& backend) -> RowOp {
    return [runner = std::make_shared<Runner>(backend, problem)](int first, int count) {
      return (*runner)(first, count);
    };
  });
  if (spec.residual) {
    const Floats normed = columns(got, 2 * width, width, width);
    got = columns(got, 2 * width, 0, width);
    Estimates wanted = exactly(got);
    rms_norm(wanted, problem.next_norm, kEpsilon);
    expect_near("norm", normed, wanted, width, 2 * device.epsilon());
  }
  Estimates wanted = problem.solve(device);
  unscale_rows(got, wanted, std::vector(spec.rows, double{spec.scale} * spec.scale));
  expect_near("sum", got, wanted, width, kFloat);
}

void test_poison(const TestDevice& device, const Spec& spec) {
  const Problem problem(spec);
  const auto run = [&](const Problem& p) { return Runner(device.backend(), p)(0, p.rows); };
  const Floats clean = run(problem);
  for (const float poison : kPoisons) {
    for (const auto input : {&Problem::x, &Problem::normed}) {
      Problem poisoned = problem;
      for (int row = 0; row < spec.rows; row += 5)
        (poisoned.*input)[row * spec.width + row] = poison;
      expect_poison_in(
          concat(poison, input == &Problem::x ? " in the router's" : " in the experts'", " input"),
          run(poisoned), clean, spec.rows, [](int row) { return row % 5 == 0; });
    }
    // The selection must not pass over an expert whose logit is not a number.
    Problem poisoned = problem;
    poisoned.router[3 * spec.width] = poison;
    expect_poison_in(concat(poison, " in one expert's router weights"), run(poisoned), clean,
                     spec.rows, [](int) { return true; });
  }
}

}  // namespace

void add_moe_cases(Cases& cases) {
  const auto add = [&](std::string_view name, const Spec& spec) {
    cases.push_back({concat("moe/", name), [=](const TestDevice& d) { test_moe(d, spec); }});
  };
  constexpr Scoring kSoftplus = Scoring::SqrtSoftplus;
  add("one", {.experts = 1, .top_k = 1});
  add("softmax", {});
  add("all-chosen",
      {.experts = kMaxExpertsPerToken, .top_k = kMaxExpertsPerToken, .shared_width = 32});
  add("ties", {.experts = 70, .top_k = 5, .rule = Rule::Ties});
  add("crowd", {.rows = 130, .experts = 200, .top_k = 1, .rule = Rule::Crowd});
  add("shared-gate", {.width = 288,
                      .experts = 32,
                      .top_k = 8,
                      .shared_width = 160,
                      .shared_gate = true,
                      .residual = true});
  add("fused-gelu",
      {.width = 96, .expert_width = 704, .fused = true, .gating = kGelu, .expert_scales = true});
  add("biased-clamped", {.experts = 33,
                         .top_k = 6,
                         .shared_width = 32,
                         .gating = {.limit = 0.7F},
                         .scoring = kSoftplus,
                         .rule = Rule::Biased,
                         .expert_scales = true});
  add("sigmoid", {.experts = 40,
                  .top_k = 4,
                  .shared_width = 32,
                  .scoring = Scoring::Sigmoid,
                  .rule = Rule::Biased,
                  .expert_scales = true});
  for (const bool fused : {false, true}) {
    add(fused ? "biases/fused" : "biases/apart",
        {.width = 96,
         .top_k = 4,
         .expert_width = 160,
         .types = {MXFP4, MXFP4, MXFP4},
         .fused = fused,
         .gating = {.slope = 1.702F, .limit = 1.5F, .offset = 1},
         .residual = fused,
         .biases = true});
  }
  add("weight-scales", {.expert_width = 64, .types = {NVFP4, NVFP4, F16}, .weight_scales = true});
  add("table", {.top_k = 6, .scoring = kSoftplus, .rule = Rule::Table, .expert_scales = true});
  add("most", {.rows = kMaxRows,
               .width = 32,
               .experts = kMaxExperts,
               .top_k = 10,
               .shared_width = 32,
               .shared_gate = true,
               .residual = true});
  add("mixed-types", {.width = 256,
                      .experts = 5,
                      .expert_width = 96,
                      .types = {Q4_K, Q8_0, Q5_0},
                      .shared_width = 256,
                      .shared_types = {F16, Q6_K, Q4_K},
                      .shared_gate = true});
  for (const int exponent : {8, -8, 15, -15}) {
    for (const DType type : {F16, Q8_0, Q4_K}) {
      const Spec spec{.rows = 18,
                      .width = 256,
                      .experts = 3,
                      .expert_width = 256,
                      .types = {type, type, type},
                      .shared_width = 256,
                      .shared_types = {type, type, type},
                      .scale = std::ldexp(1.0F, exponent)};
      cases.push_back({concat("range/moe/", type_info(type).name, "/2^", 2 * exponent),
                       [=](const TestDevice& d) { test_moe(d, spec); }});
    }
  }
  for (const auto& variant :
       {std::pair{"softmax", Spec{.experts = 40, .top_k = 6}},
        {"quantized",
         {.types = {Q8_0, Q4_0, Q8_0}, .shared_width = 32, .shared_gate = true, .residual = true}},
        {"clamped", {.gating = {.limit = 0.7F}, .scoring = kSoftplus, .rule = Rule::Biased}}}) {
    cases.push_back({concat("poison/moe/", variant.first),
                     [=](const TestDevice& d) { test_poison(d, variant.second); }});
  }
  // More K tiles than any pipeline has stages.
  add("wide", {.rows = 18, .width = 2304, .experts = 3, .types = {Q4_K, Q4_K, Q8_0}});
  add("deep", {.rows = 18, .experts = 3, .expert_width = 2304, .types = {F16, F16, Q6_K}});
  // On a GPU, each block goes through several experts, and the shared one has more K tiles.
  add("many-experts", {.rows = 70,
                       .width = 288,
                       .experts = kMaxExperts,
                       .top_k = kMaxExpertsPerToken,
                       .expert_width = 160,
                       .types = {Q4_0, Q4_0, Q8_0},
                       .shared_width = 416,
                       .shared_types = {Q8_0, F16, Q5_0}});
  for (const DType type : kSupportedTypes) {
    const int block = std::max(type_info(type).block_values, kGroup);
    add(type_info(type).name, {.rows = 18,
                               .width = round_up(160, block),
                               .experts = 3,
                               .expert_width = round_up(96, block),
                               .types = {type, type, type}});
  }
}

}  // namespace draftline::test
