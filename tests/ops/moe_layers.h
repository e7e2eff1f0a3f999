// Random mixture-of-experts layers: their reference results, and a way to run them on a back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "checks.h"
#include "ops/offload.h"

namespace draftline::test::moe {

inline constexpr double kFloat = 0x1p-22;
inline constexpr float kEpsilon = 1e-3F;
inline constexpr int kTableTokens = 11;

struct Types {
  DType gate = DType::F32, up = DType::F32, down = DType::F32;
};

enum class Rule {
  Random,
  Ties,    // experts have three distinct routers between them
  Crowd,   // a bias sends all rows to the same experts
  Biased,  // a bias changes some choices
  Table,   // which may repeat an expert within a row
};

struct Spec {
  int rows = 40, width = 64, experts = 8, top_k = 2, expert_width = 32;
  Types types;
  bool fused = false;  // gate and up in one stack
  int shared_width = 0;
  Types shared_types;
  bool shared_gate = false;
  GluActivation gating;
  Scoring scoring = Scoring::Softmax;
  Rule rule = Rule::Random;
  bool expert_scales = false;
  bool residual = false;
  float scale = 1;             // of the experts' input; gate * up grows with its square
  bool biases = false;         // of the router's logits and of every matrix
  bool weight_scales = false;  // one for each matrix of each expert
  int layer = 0;               // each has weights of its own
};

struct BiasedMatrix : Matrix {
  using Matrix::Matrix;
  Floats bias;
};

struct Expert {
  Expert(Types types, int inputs, int width, Random& random)
      : gate(types.gate, width, inputs, random),
        up(types.up, width, inputs, random),
        down(types.down, inputs, width, random) {}

  Estimates apply(const TestDevice& device, const GluActivation& gating,
                  std::span<const float> rows, double scale) const {
    const Estimates gates = matmul_reference(device, gate, rows, Input::Dense, gate.bias);
    const Estimates ups = matmul_reference(device, up, rows, Input::Dense, up.bias);
    Floats hidden;
    std::vector<double> bounds;
    for (size_t i = 0; i < gates.size(); ++i) {
      const double limit = gating.limit;
      const double g = std::min(gates[i].value, limit);
      const double u = std::clamp(ups[i].value, -limit, limit) + gating.offset;
      const double activated = g / (1 + std::exp(-g * (gating.slope + gating.cubic * g * g)));
      const double activated_bound =
          1.2 * gates[i].bound + 1e-6 * scale;  // its slope is less than 1.2
      hidden.push_back(static_cast<float>(activated * u));
      bounds.push_back(std::abs(activated) * ups[i].bound +
                       activated_bound * (std::abs(u) + ups[i].bound));
    }
    Estimates results = matmul_reference(device, down, hidden, Input::Dense, down.bias);
    const size_t width = down.inputs;
    for (size_t i = 0; i < results.size(); ++i) {
      double squares = 0;
      for (size_t j = 0; j < width; ++j) {
        const double error =
            down.values[i % down.outputs * width + j] * bounds[i / down.outputs * width + j];
        squares += error * error;
      }
      results[i].bound += std::sqrt(squares);
    }
    return results;
  }

  BiasedMatrix gate, up, down;
};

// An MoE layer and its inputs, on the host.
struct Problem : Spec {
  explicit Problem(const Spec& spec) : Spec(spec) {
    Random random(rows + width + experts + layer);
    for (int e = 0; e < experts; ++e) routed.emplace_back(types, width, expert_width, random);
    if (shared_width > 0) shared.emplace_back(shared_types, width, shared_width, random);
    x = random.dense_rows(rows, width);
    normed = random.normals(static_cast<size_t>(rows) * width, scale);
    router_norm = random.normals(width, 0.2F, 1);
    next_norm = random.normals(width, 0.2F, 1);
    router = random.normals(static_cast<size_t>(experts + shared_gate) * width,
                            1 / std::sqrt(static_cast<float>(width)));
    if (expert_scales) scales = random.normals(experts, 0.3F, 1.5F);
    for (int row = 0; row < rows; ++row) tokens.push_back(random.below(kTableTokens));
    if (biases) logit_bias = random.normals(experts);
    for (Expert& expert : routed) {
      for (BiasedMatrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
        if (biases) matrix->bias = random.normals(matrix->outputs, 0.5F);
        if (weight_scales) matrix->set_scale(0.1F * (1 + random.below(20)));
      }
    }

    if (rule == Rule::Ties) {
      for (int i = 3 * width; i < experts * width; ++i) router[i] = router[i - 3 * width];
    } else if (rule == Rule::Crowd) {
      bias.resize(experts);
      std::fill_n(bias.rbegin(), top_k, 16);
    } else if (rule == Rule::Biased) {
      bias = random.normals(experts, 0.3F, -1);
    } else if (rule == Rule::Table) {
      for (int i = 0; i < kTableTokens * top_k; ++i) table.push_back(random.below(experts));
      std::fill_n(table.begin(), 6 * top_k, experts - 1);
    }
  }

  // Each expert's weight for a row, and last the shared one's.
  std::vector<double> route(int row) const {
    Estimates input = exactly(Floats(&x[row * width], &x[row * width] + width));
    rms_norm(input, router_norm, kEpsilon);
    const auto logit = [&](int output) {
      double sum = output < std::ssize(logit_bias) ? logit_bias[output] : 0;
      for (int i = 0; i < width; ++i) sum += router[output * width + i] * input[i].value;
      return sum;
    };
    std::vector<double> scores, keys;
    for (int e = 0; e < experts; ++e) {
      const bool softmax = scoring == Scoring::Softmax;
      const double odds = std::exp(logit(e));
      const bool sigmoid = scoring == Scoring::Sigmoid;
      scores.push_back(softmax ? odds : sigmoid ? odds / (1 + odds) : std::sqrt(std::log1p(odds)));
      keys.push_back((softmax ? logit(e) : scores[e]) + (bias.empty() ? 0 : bias[e]));
    }
    std::vector<int> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int e) { return keys[e]; });
    if (!table.empty()) {
      order.assign(&table[tokens[row] * top_k], &table[tokens[row] * top_k] + top_k);
    } else if (top_k < experts) {
      const double margin = keys[order[top_k - 1]] - keys[order[top_k]];
      expect(!(margin > 0 && margin < 5e-6), "row ", row, " of the test is too close to call");
    }
    order.resize(top_k);

    double sum = 0;
    for (const int e : order) sum += scores[e];
    std::vector<double> weights(experts);
    for (const int e : order) weights[e] += scores[e] / sum * (expert_scales ? scales[e] : 1);
    weights.push_back(shared_gate ? 1 / (1 + std::exp(-logit(experts))) : 1);
    return weights;
  }

  Estimates solve(const TestDevice& device) const {
    std::vector<std::vector<double>> weights(rows);
    for (int row = 0; row < rows; ++row) weights[row] = route(row);
    Estimates sums = residual ? exactly(x) : Estimates(x.size());
    for (int e = 0; e < experts + std::ssize(shared); ++e) {
      std::vector<int> assigned;
      Floats inputs;
      for (int row = 0; row < rows; ++row) {
        if (weights[row][e] == 0) continue;
        assigned.push_back(row);
        inputs.insert(inputs.end(), &normed[row * width], &normed[row * width] + width);
      }
      const Estimates results =
          (e < experts ? routed[e] : shared[0]).apply(device, gating, inputs, scale);
      for (size_t i = 0; i < results.size(); ++i) {
        const int row = assigned[i / width];
        Estimate& sum = sums[static_cast<size_t>(row) * width + i % width];
        sum.value += weights[row][e] * results[i].value;
        sum.bound +=
            std::abs(weights[row][e]) * (results[i].bound + 1e-5 * std::abs(results[i].value)) +
            kFloat * std::abs(sum.value);
      }
    }
    return sums;
  }

  std::vector<Expert> routed, shared;
  Floats x, normed, router, router_norm, next_norm, bias, scales, logit_bias;
  std::vector<int32_t> tokens, table;
};

// An expert cache that several layers share. The first one's Runner creates it.
struct SharedCache {
  int layers, slots;
  std::unique_ptr<ExpertCache> cache;
};

// A Problem on a device. A row's results are the sum, or x and then its norm.
class Runner {
 public:
  // With a cache, the routed experts are offloaded.
  Runner(Backend& backend, const Problem& problem, SharedCache* shared = nullptr)
      : backend_(backend), p_(problem), normed_(backend, p_.width) {
    weights_.push_back(backend.moe().load_router(p_.router, p_.width));
    moe_.router = {weights_.back().get(),
                   {router_norm_.data(), kEpsilon},
                   p_.top_k,
                   p_.scoring,
                   bias_.data(),
                   table_.data(),
                   scales_.data(),
                   keep(p_.logit_bias)};
    moe_.routed = load(p_.routed, shared != nullptr);
    if (!p_.shared.empty()) moe_.shared = load(p_.shared, false);
    if (!shared) return;
    if (!shared->cache)
      shared->cache =
          backend.offloading()->expert_cache(moe_.routed, shared->layers, shared->slots);
    moe_.routed.cache = shared->cache.get();
    moe_.routed.cache_layer = p_.layer;
  }

  Floats operator()(int first, int count) {
    const size_t start = static_cast<size_t>(first) * p_.width;
    const size_t size = static_cast<size_t>(count) * p_.width;
    backend_.upload(x_.data(), &p_.x[start], sizeof(float) * size);
    const MoeInput in{x_.data(), normed_.write(&p_.normed[start], count), tokens_.data() + first,
                      count};
    if (!p_.residual) {
      backend_.moe().forward(moe_, in, sums_.data());
      return to_host(backend_, sums_, size);
    }
    backend_.moe().forward_residual(moe_, in, x_.data(), {next_norm_.data(), kEpsilon}, *normed_);
    return side_by_side({to_host(backend_, x_, size), normed_.read(count)}, count);
  }

 private:
  const float* keep(const Floats& values) {
    return vectors_.emplace_back(to_device(backend_, values)).data();
  }

  ExpertMatrix stack(const std::vector<Expert>& experts, bool offloaded,
                     std::initializer_list<BiasedMatrix Expert::*> roles) {
    std::vector<std::byte> bytes;
    Floats biases, scales;
    for (const Expert& expert : experts) {
      for (const auto role : roles) {
        const BiasedMatrix& matrix = expert.*role;
        bytes.insert(bytes.end(), matrix.bytes.begin(), matrix.bytes.end());
        biases.insert(biases.end(), matrix.bias.begin(), matrix.bias.end());
        scales.insert(scales.end(), matrix.scales.begin(), matrix.scales.end());
      }
    }
    const Matrix& one = experts.front().**roles.begin();
    const int stride = one.outputs * static_cast<int>(roles.size());
    const Tensor tensor{"stack", one.type, {one.inputs, stride, std::ssize(experts), 1},
                        3,       bytes,    scales};
    weights_.push_back(offloaded ? backend_.offloading()->load_to_host(tensor)
                                 : backend_.load(tensor));
    return {weights_.back().get(), stride, 0, keep(biases)};
  }

  Experts load(const std::vector<Expert>& experts, bool offloaded) {
    Experts loaded{.count = static_cast<int>(experts.size()),
                   .width = experts.front().gate.outputs,
                   .down = stack(experts, offloaded, {&Expert::down}),
                   .gating = p_.gating};
    if (p_.fused) {
      loaded.gate = loaded.up = stack(experts, offloaded, {&Expert::gate, &Expert::up});
      loaded.up.first = loaded.width;
    } else {
      loaded.gate = stack(experts, offloaded, {&Expert::gate});
      loaded.up = stack(experts, offloaded, {&Expert::up});
    }
    return loaded;
  }

  Backend& backend_;
  const Problem& p_;
  TestActivations normed_;
  Buffer<float> x_ = to_device(backend_, p_.x), sums_ = to_device(backend_, p_.x);
  Buffer<float> router_norm_ = to_device(backend_, p_.router_norm);
  Buffer<float> next_norm_ = to_device(backend_, p_.next_norm);
  Buffer<float> bias_ = to_device(backend_, p_.bias), scales_ = to_device(backend_, p_.scales);
  Buffer<int32_t> tokens_ = to_device(backend_, p_.tokens), table_ = to_device(backend_, p_.table);
  std::vector<std::unique_ptr<Weight>> weights_;
  std::vector<Buffer<float>> vectors_;
  Moe moe_;
};

}  // namespace draftline::test::moe
