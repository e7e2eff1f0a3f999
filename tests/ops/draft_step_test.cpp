// Tests the ops of a draft step: project_cell, sample_draft_step and sample_from_pool.
#include <cmath>
#include <iterator>
#include <tuple>
#include <utility>

#include "checks.h"
#include "draft_sequences.h"

namespace draftline::test {
namespace {

using Kind = RnnCell::Kind;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// One column: y and g for each gate, and the state s. Returns the output.
double reference_cell(Kind kind, const double (&y)[3], const double (&g)[3], double& s) {
  switch (kind) {
    case Kind::Sigmoid:
      return s = logistic(y[0] + g[0]);
    case Kind::Silu:
      return s = (y[0] + g[0]) * logistic(y[0] + g[0]);
    case Kind::Gate:
      return logistic(y[0] + g[0]) * s;
    case Kind::Rnn:
      s = std::lerp(std::tanh(y[1] + g[1]), s, logistic(y[0] + g[0]));
      return std::tanh(y[2] + g[2]);
    case Kind::Gru:
      return s = std::lerp(std::tanh(y[2] + logistic(y[0] + g[0]) * g[2]), s,
                           logistic(y[1] + g[1]));
  }
  return 0;
}

void test_cell(const TestDevice& device, Kind kind, int width, int inputs) {
  Backend& backend = device.backend();
  Random random(1);
  const TestSequences test(backend, {2, 1, 3, 3, 1, 2, 2, 3, 1});
  const int sequences = test.sequences.count,
            gates = kind == Kind::Rnn || kind == Kind::Gru ? 3 : 1;
  const int outputs = gates * width;
  const Matrix matrix(outputs, inputs, random.normals(outputs * inputs, 1 / std::sqrt(inputs)));
  const auto weight = matrix.load(backend);
  const Floats bias = random.normals(outputs), precomputed = random.normals(test.drafts * outputs);
  const auto device_bias = to_device(backend, bias), device_given = to_device(backend, precomputed);
  Estimates state = exactly(random.normals(test.drafts * width));
  Floats start;
  for (const Estimate& each : state) start.push_back(static_cast<float>(each.value));
  const auto device_state = to_device(backend, start);
  TestActivations in(backend, inputs), out(backend, std::max(width, 32));
  Estimates wanted(sequences * width);
  // No cell's slope is much over 1, and its inputs are sums of rounded products near 1 in all.
  const double bound = 16 * device.epsilon() + 1e-5;

  for (DraftStep step{test.sequences, 0}; step.index < 3; ++step.index) {
    const Floats x = random.normals(sequences * inputs);
    const bool bare = step.index == 1;
    const RnnCell cell{kind, width, bare ? nullptr : device_bias.data(),
                       bare ? nullptr : device_given.data(), device_state.data()};
    backend.drafting().project_cell(in.write(x.data(), sequences), *weight, cell, step,
                                    width > 1 ? &*out : nullptr);

    const Estimates products =
        matmul_reference(device, matrix, x, Input::Dense, bare ? Floats{} : bias);
    for (int c = 0; c < sequences; ++c) {
      if (step.index >= test.spans[c].drafts) continue;
      const int draft = test.spans[c].first_draft + step.index;
      for (int i = 0; i < width; ++i) {
        double y[3] = {}, g[3] = {};
        for (int gate = 0; gate < gates; ++gate) {
          y[gate] = products[c * outputs + gate * width + i].value;
          if (!bare)
            g[gate] = precomputed[(kind == Kind::Gru ? c : draft) * outputs + gate * width + i];
        }
        Estimate& s = state[(kind == Kind::Sigmoid ? draft : c) * width + i];
        if (gates == 3 && step.index == 0) s.value = 0;
        wanted[c * width + i] = {reference_cell(kind, y, g, s.value), bound};
        s.bound = bound;
      }
    }
    expect_near("state", to_host(backend, device_state, state.size()), state, width, 0);
    if (width > 1) expect_near("out", out.read(sequences), wanted, width, device.epsilon());
  }
}

// `count` distinct numbers below `limit`, in no order.
Ids some_of(Random& random, int count, int limit) {
  Ids all(limit);
  std::iota(all.begin(), all.end(), 0);
  for (int i = 0; i < count; ++i) std::swap(all[i], all[i + random.below(limit - i)]);
  all.resize(count);
  return all;
}

using Entries = std::vector<std::pair<int32_t, double>>;  // token, score

int32_t winner(Entries entries) {
  std::ranges::sort(entries, {}, [](const auto& entry) { return entry.first; });
  const auto score = [&](int i) { return entries[i].second; };
  return entries[best_first(static_cast<int>(entries.size()), score)[0]].first;
}

struct DrawCase {
  int columns;
  bool reduced = false;
  bool adds = true;
  DType table = DType::F16;
};

void test_draw(const TestDevice& device, const DrawCase& shape, float temperature) {
  Backend& backend = device.backend();
  Random random(3);
  const TestSequences test(backend, {3, 1, 4, 2, 4}, temperature);
  const int sequences = test.sequences.count, columns = shape.columns;
  const int vocabulary = columns + (shape.reduced ? 50 : 0);
  const int width = round_up(96, type_info(shape.table).block_values);
  const auto table = Matrix(shape.table, vocabulary, width, random).load(backend);

  Floats logits = awkward_rows(random, test.drafts, columns);
  const Ids ids = shape.reduced ? some_of(random, columns, vocabulary) : Ids{};
  Floats addition(shape.adds ? sequences * columns : 0);
  for (float& value : addition) value = static_cast<float>(random.below(3));  // ties survive

  const auto device_logits = to_device(backend, logits),
             device_addition = to_device(backend, addition);
  const auto device_ids = to_device(backend, ids);
  const Buffer<float> floats(backend, sequences * width), looked_up(backend, sequences * width);
  TestActivations rows(backend, width);
  for (DraftStep step{test.sequences, 0}; step.index < test.sequences.longest; ++step.index) {
    backend.drafting().sample_draft_step(
        {device_logits.data(), columns, device_ids.data(), device_addition.data()}, step,
        test.slots(),
        shape.adds ? PreviousEmbedding{table.get(), floats.data(), &*rows} : PreviousEmbedding{});
  }

  Ids wanted, last;
  for (int c = 0; c < sequences; ++c) {
    for (int j = 0; j < test.spans[c].drafts; ++j) {
      const int draft = test.spans[c].first_draft + j;
      Entries entries;
      for (int column = 0; column < columns; ++column) {
        const int32_t token = ids.empty() ? column : ids[column];
        float& logit = logits[draft * columns + column];
        if (shape.adds) logit += addition[c * columns + column];
        entries.emplace_back(token, test.keyed(draft, logit, token));
      }
      wanted.push_back(winner(entries));
    }
    last.push_back(wanted.back());
  }
  expect(test.sampled(backend) == wanted, "the draws differ");
  const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  expect(std::ranges::equal(to_host(backend, device_logits, logits.size()), logits, same),
         "the logits were not added to in place");
  if (!shape.adds) return;

  backend.embed(*table, to_device(backend, last).data(), sequences, 1, looked_up.data());
  const Floats embedded = to_host(backend, looked_up, sequences * width);
  expect_same_bits("fed floats", to_host(backend, floats, sequences * width), embedded, width);
  Estimates rounded = exactly(embedded);
  for (Estimate& each : rounded) each.bound = 0x1p-24;  // the spacing of the smallest fp16 values
  expect_near("fed rows", rows.read(sequences), rounded, width, device.epsilon());
}

// The second step of sequences of two.
struct Pooled {
  static constexpr int kDraftSequences = 13, kInputs = 544, kExtras = 288, kColumns = 4200;

  Pooled(int rank, int size, bool corrects)
      : width(rank),
        count(size),
        rows(random.normals(kDraftSequences * count * width, corrects ? 1 : 0)) {
    for (int c = 0; c < kDraftSequences; ++c)
      std::ranges::copy(some_of(random, count, kColumns), std::back_inserter(columns));
  }

  // Runs some of the sequences. Returns their logits, the extras and the draws.
  std::tuple<Floats, Floats, Ids> run(Backend& backend, const TestSequences& test, int first,
                                      const Floats& base) const {
    const int sequences = test.sequences.count;
    const auto down_weight = down.load(backend), extra_weight = extra.load(backend);
    const auto device_given = to_device(backend, precomputed),
               device_rows = to_device(backend, rows);
    const auto device_columns = to_device(backend, columns);
    const auto logits = to_device(backend, base);
    const Buffer<float> extras(backend, kDraftSequences * kExtras);
    TestActivations in(backend, kInputs);
    const CandidatePool pool{down_weight.get(),
                             device_given.data() + 2 * first * width,
                             device_columns.data() + first * count,
                             device_rows.data() + first * count * width,
                             count,
                             extra_weight.get(),
                             extras.data()};
    backend.drafting().sample_from_pool(in.write(&x[first * kInputs], sequences), pool,
                                        logits.data(), kColumns, {test.sequences, 1}, test.slots(),
                                        {});
    return {to_host(backend, logits, base.size()), to_host(backend, extras, sequences * kExtras),
            test.sampled(backend)};
  }

  Random random{2};
  int width, count;
  Matrix down{width, kInputs, random.normals(width * kInputs, 1 / std::sqrt(kInputs))};
  Matrix extra{kExtras, kInputs, random.normals(kExtras * kInputs)};
  Floats x = random.normals(kDraftSequences * kInputs),
         precomputed = random.normals(2 * kDraftSequences * width), rows;
  Ids columns;
};

void test_pool_products(const TestDevice& device, int width) {
  constexpr int kDraftSequences = Pooled::kDraftSequences, kColumns = Pooled::kColumns;
  const Pooled pooled(width, 37, true);
  const auto invariant = [&](bool extras) {
    return expect_invariant(device, kDraftSequences, [&](Backend& backend) -> RowOp {
      return [&](int first, int count) {
        const auto results =
            pooled.run(backend, {backend, Ids(count, 2)}, first, Floats(2 * count * kColumns, 1));
        return extras ? std::get<1>(results) : std::get<0>(results);
      };
    });
  };
  expect_near("extra", invariant(true),
              matmul_reference(device, pooled.extra, pooled.x, Input::Dense, {}), Pooled::kExtras,
              0);

  const Estimates products = matmul_reference(device, pooled.down, pooled.x, Input::Dense, {});
  Estimates wanted(2 * kDraftSequences * kColumns, {1, width * 1e-6});
  for (size_t i = 0; i < pooled.rows.size(); ++i) {
    const size_t sequence = i / width / pooled.count, draft = 2 * sequence + 1;
    const auto [y, bound] = products[sequence * width + i % width];
    const double u = y + pooled.precomputed[draft * width + i % width];
    Estimate& logit = wanted[draft * kColumns + pooled.columns[i / width]];
    logit.value += pooled.rows[i] * u * logistic(u);
    logit.bound += std::abs(pooled.rows[i]) * bound * 1.1;  // SiLU's greatest slope
  }
  expect_near("logits", invariant(false), wanted, kColumns, 0);
}

// The last sequence has ended. Without corrections, ties survive.
void test_pool_draws(const TestDevice& device, int count, bool corrects, float temperature) {
  Pooled pooled(32, count, corrects);
  Ids lengths(Pooled::kDraftSequences, 2);
  lengths.back() = 1;
  const TestSequences test(device.backend(), lengths, temperature);
  const Floats kinds = awkward_rows(pooled.random, Pooled::kDraftSequences, Pooled::kColumns);
  Floats base;
  for (int draft = 0; draft < test.drafts; ++draft) {
    std::copy_n(&kinds[draft / 2 * Pooled::kColumns], Pooled::kColumns, std::back_inserter(base));
  }
  const auto [logits, extras, sampled] = pooled.run(device.backend(), test, 0, base);

  Ids wanted(test.drafts, -1);
  for (int draft = 1; draft < test.drafts; draft += 2) {
    Entries entries;
    for (const int32_t token : std::span(pooled.columns).subspan(draft / 2 * count, count)) {
      entries.emplace_back(token,
                           test.keyed(draft, logits[draft * Pooled::kColumns + token], token));
    }
    wanted[draft] = winner(entries);
  }
  expect(sampled == wanted, "the draws differ");
}

}  // namespace

void add_draft_step_cases(Cases& cases) {
  const std::pair<const char*, Kind> kinds[] = {
      {"silu", Kind::Silu}, {"gate", Kind::Gate}, {"rnn", Kind::Rnn}, {"gru", Kind::Gru}};
  for (const auto& [name, kind] : kinds) {
    cases.push_back({concat("heads/cell/", name), [kind = kind](const TestDevice& d) {
                       test_cell(d, kind, 32, 96);
                       test_cell(d, kind, 160, 1184);
                     }});
  }
  cases.insert(
      cases.end(),
      {{"heads/cell/sigmoid", [](const TestDevice& d) { test_cell(d, Kind::Sigmoid, 1, 288); }},
       {"heads/pool/32", [](const TestDevice& d) { test_pool_products(d, 32); }},
       {"heads/pool/288", [](const TestDevice& d) { test_pool_products(d, 288); }}});

  for (const int count : {1, 37, 2048, 4096}) {
    cases.push_back({concat("heads/pool/draw-", count), [count](const TestDevice& d) {
                       for (const bool corrects : {false, true}) {
                         for (const float temperature : {0.0F, 0.7F})
                           test_pool_draws(d, count, corrects, temperature);
                       }
                     }});
  }

  std::vector<std::pair<std::string, DrawCase>> sampling_rows = {
      {"2048", {2048}},
      {"2049", {2049}},
      {"wide", {20011}},
      {"reduced", {.columns = 2500, .reduced = true}},
      {"bare", {.columns = 2500, .adds = false}}};
  for (const DType type : kSupportedTypes) {
    sampling_rows.push_back({std::string(type_info(type).name), {.columns = 75, .table = type}});
  }
  for (const auto& [name, shape] : sampling_rows) {
    cases.push_back({"heads/draw/" + name, [shape = shape](const TestDevice& d) {
                       for (const float temperature : {0.0F, 0.7F})
                         test_draw(d, shape, temperature);
                     }});
  }
}

}  // namespace draftline::test
