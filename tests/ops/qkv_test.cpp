// Tests the QKV projection and the KV cache's store, through project_qkv and read_cache.
#include <cmath>
#include <memory>

#include "checks.h"
#include "kv_caches.h"

namespace draftline::test {
namespace {

constexpr int kInputs = 256;
constexpr float kNormEpsilon = 1e-4F;

struct Options {
  Attention attention{
      .heads = 4, .kv_heads = 2, .head_size = 32, .table_column = 1, .table_columns = 3};
  DType types[3] = {DType::F16, DType::F16, DType::F16};
  int pairs = 16;
  bool adjacent = false;
  float gain = 1;
  bool biased = false;
  bool normed = false;
  bool queries = true;
  bool keys = true;
  bool gated = false;
  bool values_normed = false;
  bool values_from_keys = false;
  QueryTemperature temperature;
  float weight_scale = 1;  // the queries'; the keys have twice and the values three times that

  int q_width() const { return attention.heads * attention.head_size; }
};

// The weights of queries, keys or values.
struct Part {
  Matrix matrix;
  Floats bias;
  Floats norm;
};

struct Problem : Options {
  explicit Problem(const Options& options) : Options(options) {
    Random random(1);
    for (int i = 0; i < 3; ++i) {
      const int width =
          i == 0 ? q_width() * (gated ? 2 : 1) : attention.kv_heads * attention.head_size;
      const bool has_norm = i < 2 ? normed : values_normed;
      parts.push_back({Matrix(types[i], width, kInputs, random), random.normals(biased ? width : 0),
                       random.normals(has_norm ? attention.head_size : 0, 0.3F, 1)});
      if (weight_scale != 1) parts.back().matrix.set_scale(weight_scale * (i + 1));
    }
    if (values_from_keys) parts[2] = {parts[1].matrix, parts[1].bias, parts[2].norm};
    for (int j = 0; j < pairs; ++j) frequencies.push_back(std::pow(1e4F, -1.0F * j / pairs));
  }

  std::vector<Part> parts;
  Floats frequencies;
};

class Projector {
 public:
  Projector(const TestDevice& device, Backend& backend, const Problem& problem)
      : caches(device, backend, problem.attention, 2, 1200),
        backend_(backend),
        problem_(problem),
        in_(backend, kInputs),
        q_(backend, kMaxRows * problem.q_width()),
        gates_(backend, kMaxRows * problem.q_width()) {
    Linear* linears[] = {&projection_.q, &projection_.k, &projection_.v};
    const int end = !problem.keys ? 1 : problem.values_from_keys ? 2 : 3;
    for (int i = problem.queries ? 0 : 1; i < end; ++i) {
      weights_.push_back(problem.parts[i].matrix.load(backend));
      *linears[i] = {weights_.back().get(), keep(problem.parts[i].bias)};
    }
    projection_.q_norm = {keep(problem.parts[0].norm), kNormEpsilon};
    projection_.k_norm = {keep(problem.parts[1].norm), kNormEpsilon};
    projection_.v_norm = {keep(problem.parts[2].norm), kNormEpsilon};
    projection_.rope = {keep(problem.frequencies), problem.pairs, problem.adjacent, problem.gain};
    projection_.temperature = problem.temperature;
  }

  // Returns each row's queries, then its gates.
  Floats project(const float* x, std::span<const Place> places) {
    const int rows = static_cast<int>(places.size());
    backend_.project_qkv(
        in_.write(x, rows), projection_, problem_.attention, caches.batch(places),
        {problem_.queries ? q_.data() : nullptr, problem_.gated ? gates_.data() : nullptr});
    if (!problem_.queries) return {};
    const Floats q = to_host(backend_, q_, rows * problem_.q_width());
    return problem_.gated ? side_by_side({q, to_host(backend_, gates_, q.size())}, rows) : q;
  }

  KvCaches caches;

 private:
  const float* keep(const Floats& values) {
    return vectors_.emplace_back(to_device(backend_, values)).data();
  }

  Backend& backend_;
  const Problem& problem_;
  TestActivations in_;
  Buffer<float> q_, gates_;
  std::vector<std::unique_ptr<Weight>> weights_;
  std::vector<Buffer<float>> vectors_;
  QkvProjection projection_;
};

void rotate(Estimates& x, const Problem& problem, std::span<const Place> places) {
  const size_t width = x.size() / places.size();
  for (size_t head = 0; head < x.size(); head += problem.attention.head_size) {
    for (int j = 0; j < problem.pairs; ++j) {
      Estimate& a = x[head + (problem.adjacent ? 2 * j : j)];
      Estimate& b = x[head + (problem.adjacent ? 2 * j + 1 : j + problem.pairs)];
      const int position = places[head / width].position;
      const double angle = static_cast<float>(position) * problem.frequencies[j];
      const double cos = std::cos(angle) * problem.gain;
      const double sin = std::sin(angle) * problem.gain;
      const double bound = (a.bound + b.bound + 1e-6 * std::hypot(a.value, b.value)) * problem.gain;
      const Estimate first{a.value * cos - b.value * sin, bound};
      b = {a.value * sin + b.value * cos, bound};
      a = first;
    }
  }
}

void apply_temperature(Estimates& q, const Problem& problem, std::span<const Place> places) {
  const auto [beta, period] = problem.temperature;
  for (size_t i = 0; i < q.size(); ++i) {
    const int steps = places[i / problem.q_width()].position / period;
    const double factor = 1 + beta * std::log1p(steps);
    q[i] = {q[i].value * factor, q[i].bound * factor};
  }
}

// Leaves the first half of every double head in `x`, and returns the second halves.
Estimates split_gates(Estimates& x, int size) {
  Estimates halves[2];
  for (size_t i = 0; i < x.size(); ++i) halves[i / size % 2].push_back(x[i]);
  x = halves[0];
  return halves[1];
}

void test_qkv(const TestDevice& device, const Options& options) {
  const Problem problem(options);
  const std::vector<Place> places = places_from({0, 1100}, 65);
  const int rows = static_cast<int>(places.size());
  // Probes come first; the dense rows after them are there for the invariance.
  constexpr int kProbes = 96;
  Random random(2);
  Floats x = random.probe_rows(kProbes, kInputs, 32);
  const Floats dense = random.dense_rows(rows - kProbes, kInputs);
  x.insert(x.end(), dense.begin(), dense.end());

  const Floats got = expect_invariant(device, rows, [&](Backend& backend) -> RowOp {
    return [&, projector = std::make_shared<Projector>(device, backend, problem)](int first,
                                                                                  int count) {
      if (count > 1) projector->caches.fill_with_junk();
      const auto chosen = std::span(places).subspan(first, count);
      const Floats q = projector->project(&x[first * kInputs], chosen);
      Floats cached;
      for (const Place place : chosen.first(options.keys ? count : 0)) {
        const Floats slot = projector->caches.read(place);
        cached.insert(cached.end(), slot.begin(), slot.end());
      }
      return side_by_side({q, cached}, count);
    };
  });

  const int width = static_cast<int>(got.size() / rows);
  const Floats probed(got.begin(), got.begin() + kProbes * width);
  int column = 0;
  const auto expect_next = [&](const char* name, const Estimates& wanted, double epsilon) {
    const int count = static_cast<int>(wanted.size()) / kProbes;
    expect_near(name, columns(probed, width, column, count), wanted, count, epsilon);
    column += count;
  };
  const char* const names[] = {"queries", "keys", "values"};
  for (int i = options.queries ? 0 : 1; i < (options.keys ? 3 : 1); ++i) {
    const auto& [matrix, bias, norm] = problem.parts[i];
    Estimates wanted =
        matmul_reference(device, matrix, std::span(x).first(kProbes * kInputs), Input::Probe, bias);
    const bool gated = i == 0 && options.gated;
    const Estimates gates = gated ? split_gates(wanted, options.attention.head_size) : Estimates();
    if (!norm.empty()) rms_norm(wanted, norm, kNormEpsilon);
    if (i < 2) rotate(wanted, problem, std::span(places).first(kProbes));
    if (i == 0) apply_temperature(wanted, problem, places);
    expect_next(names[i], wanted, i == 0 ? device.epsilon() : 0x1p-11);
    if (gated) expect_next("gates", gates, device.epsilon());
  }
}

// A layer that shares another's cache must leave it alone.
void test_queries_alone(const TestDevice& device) {
  const Problem problem({.keys = false});
  Projector projector(device, device.backend(), problem);
  const Floats junk = projector.caches.read({0, 5});
  projector.project(Random(3).dense_rows(1, kInputs).data(), {{{0, 5}}});
  expect_same_bits("slot", projector.caches.read({0, 5}), junk, junk.size());
}

// Rows with a null page or a null table get their queries, and leave the cache alone.
void test_uncached_rows(const TestDevice& device) {
  const Problem problem({});
  const Floats x = Random(3).dense_rows(4, kInputs);
  Projector whole(device, device.backend(), problem);
  const Floats wanted = whole.project(x.data(), {{{0, 63}, {0, 64}, {1, 5}, {1, 6}}});

  Projector gapped(device, device.backend(), problem);
  gapped.caches.drop_before(0, 64);
  const Floats junk = gapped.caches.read({0, 63});
  const Floats got = gapped.project(x.data(), {{{0, 63}, {0, 64}, {-1, 5}, {1, 6}}});
  expect_same_bits("queries", got, wanted, got.size() / 4);
  for (const Place place : {Place{0, 63}, Place{0, 65}, Place{1, 5}}) {
    expect_same_bits("untouched slot", gapped.caches.read(place), junk, junk.size());
  }
  for (const Place place : {Place{0, 64}, Place{1, 6}}) {
    expect_same_bits("slot", gapped.caches.read(place), whole.caches.read(place), junk.size());
  }
}

// attention_test.cpp has the keys and values that fp16 cannot hold.
void test_largest_fp16(const TestDevice& device) {
  Problem problem({.biased = true});
  for (int i = 1; i < 3; ++i) {
    for (float& bias : problem.parts[i].bias) bias = bias < 0 ? -65504.0F : 65504.0F;
  }
  Projector projector(device, device.backend(), problem);
  projector.project(Floats(kInputs).data(), {{{0, 0}}});
  const Floats wanted = side_by_side({problem.parts[1].bias, problem.parts[2].bias}, 1);
  expect_same_bits("slot", projector.caches.read({0, 0}), wanted, wanted.size());
}

}  // namespace

void add_qkv_cases(Cases& cases) {
  using enum DType;
  const std::pair<const char*, Options> variants[] = {
      {"plain", {}},
      {"adjacent",
       {.attention = {9, 3, 64, 0, 1}, .types = {Q8_0, Q8_0, Q8_0}, .pairs = 32, .adjacent = true}},
      {"normed",
       {.attention = {2, 1, 128, 2, 3}, .types = {Q4_K, Q4_K, Q6_K}, .pairs = 64, .normed = true}},
      {"biased", {.types = {Q5_0, BF16, Q8_0}, .gain = 1.25F, .biased = true, .normed = true}},
      {"partial", {.types = {Q4_1, Q5_K, Q4_0}, .pairs = 8, .gain = 1.25F}},
      {"partial-adjacent", {.types = {F32, Q5_1, F32}, .pairs = 12, .adjacent = true}},
      {"no-queries", {.types = {Q8_0, Q8_0, Q8_0}, .normed = true, .queries = false}},
      {"no-keys", {.attention = {3, 1, 256, 0, 2}, .pairs = 128, .normed = true, .keys = false}},
      {"head-96", {.attention = {3, 3, 96, 0, 1}, .pairs = 48}},
      {"no-rope", {.pairs = 0}},
      {"temperature", {.temperature = {0.3F, 24}}},
      {"weight-scales", {.types = {NVFP4, F16, Q8_0}, .biased = true, .weight_scale = 0.3F}},
      {"gated-32", {.biased = true, .gated = true}},
      {"gated-256",
       {.attention = {3, 1, 256, 1, 2},
        .types = {Q4_K, Q4_K, Q6_K},
        .pairs = 32,
        .normed = true,
        .gated = true}},
      {"normed-values-256",
       {.attention = {2, 2, 256, 0, 1}, .pairs = 128, .normed = true, .values_normed = true}},
      {"values-from-keys-64",
       {.attention = {4, 2, 64, 0, 1}, .pairs = 32, .biased = true, .values_from_keys = true}},
      {"values-from-keys-512",
       {.attention = {2, 2, 512, 0, 1},
        .types = {Q4_K, Q8_0, Q8_0},
        .pairs = 256,
        .normed = true,
        .values_normed = true,
        .values_from_keys = true}},
      {"values-from-keys-no-queries",
       {.attention = {2, 1, 128, 0, 1},
        .pairs = 64,
        .normed = true,
        .queries = false,
        .values_normed = true,
        .values_from_keys = true}},
  };
  for (const auto& variant : variants) {
    cases.push_back(
        {concat("qkv/", variant.first), [=](const TestDevice& d) { test_qkv(d, variant.second); }});
  }
  cases.push_back({"qkv/uncached-rows", test_uncached_rows});
  cases.push_back({"qkv/queries-alone", test_queries_alone});
  cases.push_back({"qkv/largest-fp16", test_largest_fp16});
}

}  // namespace draftline::test
