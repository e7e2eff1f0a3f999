// Tests attend, called directly and replayed as a graph.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <memory>

#include "checks.h"
#include "kv_caches.h"

namespace draftline::test {
namespace {

constexpr int kInputs = 32;

Floats small_multiples(Random& random, size_t count, int largest, float unit) {
  Floats values(count);
  for (float& value : values) value = unit * (random.below(2 * largest + 1) - largest);
  return values;
}

// Keys and values can enter a cache only through a projection. These weights and inputs are small
// multiples of powers of two, so every back end stores exactly the same fp16 values.
struct Problem {
  Problem(const Attention& shape, const std::vector<int>& starts, int count, bool gated = false)
      : attention(shape),
        width(shape.heads * shape.head_size),
        kv_width(shape.kv_heads * shape.head_size),
        sequences(static_cast<int>(starts.size())),
        scale(1 / std::sqrt(static_cast<float>(shape.head_size))),
        places(places_from(starts, count)),
        key_weights(kv_width, kInputs, small_multiples(random, kv_width * kInputs, 1, 0.125F)),
        value_weights(kv_width, kInputs, small_multiples(random, kv_width * kInputs, 1, 0.125F)),
        q(random.normals(places.size() * width, 1.5F)),
        gates(random.normals(gated ? q.size() : 0, 2)) {
    for (const int start : starts) {
      inputs.push_back(small_multiples(random, (start + count) * kInputs, 6, 0.5F));
    }
  }

  int length(int sequence) const { return static_cast<int>(inputs[sequence].size() / kInputs); }

  Random random{1};
  Attention attention;
  int width, kv_width, sequences;
  float scale;
  std::vector<Place> places;
  Matrix key_weights, value_weights;
  Floats q, gates, sinks;
  std::vector<Floats> inputs;  // [sequence][position][kInputs]
};

class Attender {
 public:
  Attender(const TestDevice& device, Backend& backend, const Problem& problem)
      : backend_(backend),
        problem_(problem),
        caches_(device, backend, problem.attention, problem.sequences, 1300),
        q_(backend, problem.q.size()),
        gates_(to_device(backend, problem.gates)),
        sinks_(to_device(backend, problem.sinks)),
        out_(backend, problem.width) {
    const auto keys = problem.key_weights.load(backend);
    const auto values = problem.value_weights.load(backend);
    const int pairs = problem.attention.head_size / 2;
    const Buffer<float> no_turn(backend, pairs);
    TestActivations in(backend, kInputs);
    for (int sequence = 0; sequence < problem.sequences; ++sequence) {
      std::vector<Place> places(problem.length(sequence));
      for (int at = 0; at < problem.length(sequence); ++at) places[at] = {sequence, at};
      for (int at = 0; at < problem.length(sequence); at += kMaxRows) {
        const int rows = std::min(kMaxRows, problem.length(sequence) - at);
        backend.project_qkv(
            in.write(&problem.inputs[sequence][at * kInputs], rows),
            {.k = {keys.get()}, .v = {values.get()}, .rope = {no_turn.data(), pairs}},
            problem.attention, caches_.batch(std::span(places).subspan(at, rows)), {});
      }
      const Place first = *std::ranges::find(problem.places, sequence, &Place::sequence);
      caches_.drop_before(sequence, problem.attention.first_key(first.position));
    }
    backend.fetch(q_.data(), sizeof(float));  // before the weights are freed
  }

  // Under `key`, if there is one.
  Floats attend(int first, int count, const GraphKey& key = {}) {
    backend_.upload(q_.data(), &problem_.q[first * problem_.width],
                    sizeof(float) * count * problem_.width);
    const ForwardBatch batch = caches_.batch(std::span(problem_.places).subspan(first, count));
    const auto ops = [&] {
      float* gates = gates_.data() ? gates_.data() + first * problem_.width : nullptr;
      backend_.attend({q_.data(), gates, sinks_.data()}, problem_.attention, problem_.scale, batch,
                      *out_);
    };
    key.empty() ? ops() : backend_.run(key, ops);
    return out_.read(count);
  }

  Floats stored(Place place) { return caches_.read(place); }

 private:
  Backend& backend_;
  const Problem& problem_;
  KvCaches caches_;
  Buffer<float> q_, gates_, sinks_;
  TestActivations out_;
};

// One head. `keys` and `values` start at the first visible position, and rows are `stride` apart.
void append_reference(const TestDevice& device, const float* q, const Estimate* keys,
                      const Estimate* values, int count, int stride, int size, double scale,
                      double sink, Estimates& out) {
  std::vector<double> sums(size);
  std::vector<double> errors(size);
  double total = std::exp(sink);
  double total_error = 2e-6 * total;
  for (int key = 0; key < count; ++key, keys += stride, values += stride) {
    double score = 0;
    double squares = 0;
    for (int d = 0; d < size; ++d) {
      const double term = scale * q[d] * keys[d].value;
      score += term;
      squares += term * term;
    }
    const double weight = std::exp(score);
    const double error = weight * (device.epsilon() * (2 + 2 * std::sqrt(squares)) + 2e-6);
    total += weight;
    total_error += error;
    for (int d = 0; d < size; ++d) {
      sums[d] += weight * values[d].value;
      errors[d] += error * std::abs(values[d].value);
    }
  }
  for (int d = 0; d < size; ++d) {
    const double mean = sums[d] / total;
    out.push_back({mean, (errors[d] + std::abs(mean) * total_error) / total});
  }
}

// Replaces exact keys and values with what a q8 cache makes of them, which must be close.
void round_as_stored(const TestDevice& device, Problem problem, int sequence, Estimates& keys,
                     Estimates& values) {
  problem.attention.window = 0;  // so that no page is dropped
  Attender attender(device, device.backend(), problem);
  const int size = problem.attention.head_size, width = problem.kv_width;
  for (int position = 0; position < problem.length(sequence); ++position) {
    const Floats stored = attender.stored({sequence, position});
    for (int head = 0; head < 2 * width; head += size) {
      Estimate* exact = &(head < width ? keys : values)[position * width + head % width];
      double squares = 0, errors = 0;
      for (int d = 0; d < size; ++d) {
        squares += std::pow(exact[d].value, 2);
        errors += std::pow(exact[d].value - stored[head + d], 2);
        exact[d].value = stored[head + d];
      }
      expect(errors <= squares / (70 * 70), "position ", position, " is stored too coarsely");
    }
  }
}

// Each sequence's rows are one slice.
Estimates reference(const TestDevice& device, const Problem& problem) {
  const Attention& attention = problem.attention;
  const int size = attention.head_size;
  Estimates out;
  for (int sequence = 0; sequence < problem.sequences; ++sequence) {
    const Floats& inputs = problem.inputs[sequence];
    Estimates keys = matmul_reference(device, problem.key_weights, inputs, Input::Dense);
    Estimates values = matmul_reference(device, problem.value_weights, inputs, Input::Dense);
    if (attention.kv_type == KvType::Q8) round_as_stored(device, problem, sequence, keys, values);
    for (const Place place : problem.places) {
      if (place.sequence != sequence) continue;
      const int reach = attention.window > 0 ? attention.window - 1 : problem.length(sequence);
      const int first = std::max(0, place.position - reach);
      const int last = attention.causal
                           ? place.position
                           : std::min(problem.length(sequence) - 1, place.position + reach);
      for (int head = 0; head < attention.heads; ++head) {
        const int at =
            first * problem.kv_width + head * attention.kv_heads / attention.heads * size;
        append_reference(device, &problem.q[out.size()], &keys[at], &values[at], last - first + 1,
                         problem.kv_width, size, problem.scale,
                         problem.sinks.empty() ? -INFINITY : problem.sinks[head], out);
      }
    }
  }
  if (attention.kv_type == KvType::Q8) {
    // The rotation spreads each value's rounding error over its head.
    for (auto head = out.begin(); head != out.end(); head += size) {
      const double worst = std::ranges::max(std::span(head, size), {}, &Estimate::bound).bound;
      for (Estimate& each : std::span(head, size)) each.bound = worst + 1e-6;
    }
  }
  for (size_t i = 0; i < problem.gates.size(); ++i) {
    const double gate = 1 / (1 + std::exp(-double{problem.gates[i]}));
    out[i] = {out[i].value * gate, (out[i].bound + 2e-6 * std::abs(out[i].value)) * gate};
  }
  return out;
}

void test_attend(const TestDevice& device, const Problem& problem) {
  // A non-causal row depends on its slice, so there whole slices are what gets regrouped.
  const int rows = static_cast<int>(problem.places.size());
  const int unit = problem.attention.causal ? 1 : rows / problem.sequences;
  const Floats got = expect_invariant(device, rows / unit, [&](Backend& backend) -> RowOp {
    return [unit, attender = std::make_shared<Attender>(device, backend, problem)](
               int first, int count) { return attender->attend(first * unit, count * unit); };
  });
  expect_near("output", got, reference(device, problem), problem.width, device.epsilon());
}

// One position of the first sequence is poisoned. Only the rows whose window holds it may change:
// not the earlier ones, for which it could be a rejected draft, and not the other sequence's.
void test_poisoned_position(const TestDevice& device, int head_size, KvType kv_type) {
  constexpr int kStart = 50, kCount = 60, kPoisoned = 70, kWindow = 20;
  Problem problem({4, 2, head_size, 0, 1, kWindow, true, kv_type}, {kStart, kStart}, kCount);
  // Input column 0 reaches only one dimension of one key, and column 1 only one of one value.
  const auto isolate = [&](Matrix& matrix, int column) {
    Floats values = matrix.values;
    for (int row = 0; row < matrix.outputs; ++row) std::fill_n(&values[row * kInputs], 2, 0);
    values[3 * kInputs + column] = 1;
    matrix = Matrix(matrix.outputs, kInputs, values);
  };
  isolate(problem.key_weights, 0);
  isolate(problem.value_weights, 1);
  const Floats clean = Attender(device, device.backend(), problem).attend(0, 2 * kCount);

  const auto check = [&](const std::string& what, const Problem& poisoned,
                         const std::function<bool(int)>& affected) {
    Attender attender(device, *device.backends.back(), poisoned);
    for (const int count : device.brief ? std::vector{kCount} : std::vector{2 * kCount, 8, 1}) {
      Floats got;
      for (int first = 0; first < 2 * kCount; first += count) {
        const Floats some = attender.attend(first, count);
        got.insert(got.end(), some.begin(), some.end());
      }
      expect_poison_in(concat(what, ", ", count, " rows at a time"), got, clean, 2 * kCount,
                       affected);
    }
  };
  for (const auto& [column, poison] :
       {std::pair{0, 1e5F}, {0, -1e5F}, {1, 1e5F}, {2, NAN}, {2, INFINITY}}) {
    Problem poisoned = problem;
    poisoned.inputs[0][kPoisoned * kInputs + column] = poison;
    check(concat(poison, " in column ", column), poisoned,
          [](int row) { return kStart + row >= kPoisoned && kStart + row < kPoisoned + kWindow; });
  }
  for (const float poison : kPoisons) {
    Problem poisoned = problem;
    poisoned.q[9 * problem.width + 5] = poison;
    check(concat("a query of ", poison), poisoned, [](int row) { return row == 9; });
  }
}

// The counts stay the same, while the queries, the sequence and the length of its context change.
void test_replay(const TestDevice& device) {
  const Problem problem({4, 2, 64, 0, 1}, {3, 1150, 200}, 8);
  Attender attender(device, device.backend(), problem);
  for (const int first : {0, 8, 16}) {
    const Floats replayed = attender.attend(first, 8, {-1, 8});
    expect_same_bits(concat("rows from ", first), replayed, attender.attend(first, 8),
                     problem.width);
  }
}

// With CUDA's tiles, one long slice and 256 short ones are more than the depth of a grid.
void test_many_slices(const TestDevice& device) {
  constexpr int kLong = kMaxRows / 2;
  std::vector<int> starts(1 + kLong);
  starts[0] = kLong - 1;
  Problem problem({32, 1, 512, 0, 1}, starts, 1);
  const std::vector<Place> earlier = places_from({0}, kLong - 1);
  problem.places.insert(problem.places.begin(), earlier.begin(), earlier.end());
  problem.q = problem.random.normals(problem.places.size() * problem.width, 1.5F);
  Attender attender(device, device.backend(), problem);
  const Floats together = attender.attend(0, kMaxRows);
  Floats apart = attender.attend(0, kLong);
  std::ranges::copy(attender.attend(kLong, kLong), std::back_inserter(apart));
  expect_same_bits("all slices at once", together, apart, problem.width);
}

}  // namespace

void add_attention_cases(Cases& cases, bool cuda) {
  const auto add = [&](const char* name, const Attention& attention, const std::vector<int>& starts,
                       int count, bool gated = false) {
    cases.push_back({concat("attend/", name), [=](const TestDevice& d) {
                       test_attend(d, Problem(attention, starts, count, gated));
                     }});
  };
  add("group-1", {2, 2, 32, 0, 1}, {0}, 130);
  add("group-3", {9, 3, 64, 1, 2}, {0, 110}, 36);
  add("group-4", {4, 1, 128, 0, 1}, {230}, 72);
  add("group-7", {14, 2, 32, 2, 3}, {50}, 35);
  add("long", {4, 2, 64, 0, 1}, {1140, 505}, 17);
  // On sm_90a these go to wgmma when whole, and to mma.sync in pieces. The long ones have splits of
  // two pages.
  add("long-prefill-64", {8, 1, 64, 0, 1}, {1100}, 19);
  add("long-prefill-128", {8, 1, 128, 0, 1}, {1140}, 19);
  add("long-prefill-256", {6, 1, 256, 0, 1}, {1140}, 47, true);
  add("long-prefill-512", {8, 1, 512, 0, 1}, {1140}, 19);
  add("window-prefill-256", {4, 2, 256, 0, 1, 100}, {0, 70}, 75);
  add("block-prefill-512", {8, 1, 512, 0, 1, 0, false}, {0, 60, 250}, 9);
  add("many-sequences", {3, 1, 32, 0, 1}, {0, 1, 63, 64, 127, 128, 255, 256, 700, 15, 16, 31}, 1);
  add("window-1", {2, 1, 32, 0, 1, 1}, {120}, 18);
  add("window-20", {4, 2, 32, 1, 2, 20}, {0, 250}, 65);
  add("window-300", {3, 1, 64, 0, 1, 300}, {290, 1180}, 36);
  add("block-8", {9, 3, 64, 0, 1, 0, false}, {0, 60, 124, 520}, 8);
  add("block-16", {4, 1, 128, 0, 1, 0, false}, {1110, 7, 250}, 16);
  add("block-window-5", {4, 2, 32, 0, 1, 5, false}, {0, 120, 700}, 16);
  add("block-window-100", {4, 2, 64, 0, 1, 100, false}, {90, 345}, 16);
  add("group-16", {16, 1, 32, 0, 1}, {60, 1020}, 9);
  add("gated-32", {4, 2, 32, 0, 1}, {0, 120}, 18, true);
  add("gated-128", {2, 2, 128, 0, 1}, {120}, 10, true);
  add("head-80", {2, 2, 80, 0, 1}, {120}, 20);
  add("head-96", {4, 2, 96, 0, 1, 100}, {0, 1100}, 20);
  add("head-256/gated-group-6", {6, 1, 256, 1, 2}, {0, 120}, 12, true);
  add("head-256/group-16", {16, 1, 256, 0, 1}, {62}, 5);
  add("head-256/long", {2, 2, 256, 0, 1}, {1140}, 4);
  add("head-256/window-100", {4, 2, 256, 0, 1, 100}, {70}, 70);
  add("head-512/group-8", {8, 1, 512, 0, 1}, {122}, 10);
  add("head-512/long", {2, 1, 512, 1, 2}, {0, 1140}, 5);
  add("head-512/window-20", {2, 2, 512, 0, 1, 20}, {10}, 70);
  add("head-512/gated-block-7", {2, 1, 512, 0, 1, 0, false}, {0, 60, 250}, 7, true);
  for (const int window : {0, 20}) {
    cases.push_back({concat("attend/sinks/window-", window), [=](const TestDevice& d) {
                       Problem problem({8, 2, 64, 0, 1, window}, {0, 250, 1100}, 19);
                       problem.sinks = {-200, -3, 0, 2, 5, 9, 30, 200};
                       test_attend(d, problem);
                     }});
  }
  if (cuda) {
    cases.push_back({"attend/many-slices", test_many_slices});
  } else {
    add("head-16", {2, 1, 16, 0, 1}, {120}, 20);
    add("group-40", {40, 1, 16, 0, 1}, {124}, 9);
  }
  add("q8/group-3", {9, 3, 64, 1, 2, 0, true, KvType::Q8}, {0, 110}, 36);
  add("q8/gated-window-20", {4, 2, 128, 0, 1, 20, true, KvType::Q8}, {0, 250}, 30, true);
  add("q8/block-head-80", {2, 2, 80, 0, 1, 0, false, KvType::Q8}, {60, 520}, 8);
  add("q8/long-head-96", {4, 2, 96, 0, 1, 0, true, KvType::Q8}, {1140}, 5);
  add("q8/long-head-32", {4, 2, 32, 0, 1, 0, true, KvType::Q8}, {1140, 505}, 17);
  add("q8/head-256", {8, 1, 256, 0, 1, 0, true, KvType::Q8}, {1100}, 6, true);
  add("q8/head-512", {2, 1, 512, 0, 1, 0, true, KvType::Q8}, {122}, 10);
  cases.push_back({"poison/attention/q8",
                   [](const TestDevice& d) { test_poisoned_position(d, 32, KvType::Q8); }});
  for (const int size : {32, 128, 512}) {
    cases.push_back({concat("poison/attention/", size),
                     [=](const TestDevice& d) { test_poisoned_position(d, size, KvType::F16); }});
  }
  cases.push_back({"run/replay", test_replay});
}

}  // namespace draftline::test
