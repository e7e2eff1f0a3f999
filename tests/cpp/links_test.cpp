// project_cell, project_pool and draw_link
#include <cmath>
#include <utility>

#include "chains.h"
#include "checks.h"

namespace draftline::test {
namespace {

using Kind = Cell::Kind;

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

void test_cell(const Device& device, Kind kind, int width, int inputs) {
  Backend& backend = device.backend();
  Random random(1);
  const TestChains test(backend, {2, 1, 3, 3, 1, 2, 2, 3, 1});
  const int chains = test.chains.count, gates = kind == Kind::Rnn || kind == Kind::Gru ? 3 : 1;
  const int outputs = gates * width;
  const Matrix matrix(outputs, inputs, random.normals(outputs * inputs, 1 / std::sqrt(inputs)));
  const auto weight = matrix.load(backend);
  const Floats bias = random.normals(outputs), given = random.normals(test.drafts * outputs);
  const auto device_bias = to_device(backend, bias), device_given = to_device(backend, given);
  Estimates state = exactly(random.normals(test.drafts * width));
  Floats start;
  for (const Estimate& each : state) start.push_back(static_cast<float>(each.value));
  const auto device_state = to_device(backend, start);
  Port in(backend, inputs), out(backend, std::max(width, 32));
  Estimates wanted(chains * width);
  // No cell's slope is much over 1, and its inputs are sums of rounded products near 1 in all.
  const double bound = 16 * device.epsilon() + 1e-5;

  for (Link link{test.chains, 0}; link.index < 3; ++link.index) {
    const Floats x = random.normals(chains * inputs);
    const bool bare = link.index == 1;
    const Cell cell{kind, width, bare ? nullptr : device_bias.data(),
                    bare ? nullptr : device_given.data(), device_state.data()};
    backend.drafting().project_cell(in.write(x.data(), chains), *weight, cell, link,
                                    width > 1 ? &*out : nullptr);

    const Estimates products = product(device, matrix, x, Input::Dense, bare ? Floats{} : bias);
    for (int c = 0; c < chains; ++c) {
      if (link.index >= test.spans[c].drafts) continue;
      const int draft = test.spans[c].first_draft + link.index;
      for (int i = 0; i < width; ++i) {
        double y[3] = {}, g[3] = {};
        for (int gate = 0; gate < gates; ++gate) {
          y[gate] = products[c * outputs + gate * width + i].value;
          if (!bare) g[gate] = given[(kind == Kind::Gru ? c : draft) * outputs + gate * width + i];
        }
        Estimate& s = state[(kind == Kind::Sigmoid ? draft : c) * width + i];
        if (gates == 3 && link.index == 0) s.value = 0;
        wanted[c * width + i] = {reference_cell(kind, y, g, s.value), bound};
        s.bound = bound;
      }
    }
    expect_near("state", to_host(backend, device_state, state.size()), state, width, 0);
    if (width > 1) expect_near("out", out.read(chains), wanted, width, device.epsilon());
  }
}

void test_pool(const Device& device, int width) {
  constexpr int kChains = 19, kCount = 37, kInputs = 544, kAsides = 96;
  Random random(2);
  const Matrix down(width, kInputs, random.normals(width * kInputs, 1 / std::sqrt(kInputs)));
  const Matrix aside(kAsides, kInputs, random.normals(kAsides * kInputs));
  const Floats x = random.normals(kChains * kInputs), given = random.normals(2 * kChains * width),
               rows = random.normals(kChains * kCount * width);
  // The second link of chains of two, as either the candidates' sums or the aside.
  const auto run = [&](bool asides) {
    return expect_invariant(device, kChains, [&](Backend& backend) -> RowOp {
      struct State {
        std::unique_ptr<Weight> down, aside;
        Buffer<float> given, rows, out, aside_out;
        Port in;
      };
      const std::shared_ptr<State> s(new State{down.load(backend),
                                               aside.load(backend),
                                               to_device(backend, given),
                                               to_device(backend, rows),
                                               {backend, kChains * kCount},
                                               {backend, kChains * kAsides},
                                               Port(backend, kInputs)});
      return [&, s](int first, int count) {
        const TestChains test(backend, Ids(count, 2));
        const Pool pool{s->down.get(),
                        s->given.data() + 2 * first * width,
                        s->rows.data() + first * kCount * width,
                        kCount,
                        s->aside.get(),
                        s->aside_out.data()};
        backend.drafting().project_pool(s->in.write(&x[first * kInputs], count), pool,
                                        {test.chains, 1}, s->out.data());
        return asides ? to_host(backend, s->aside_out, count * kAsides)
                      : to_host(backend, s->out, count * kCount);
      };
    });
  };
  expect_near("aside", run(true), product(device, aside, x, Input::Dense, {}), kAsides, 0);

  const Estimates products = product(device, down, x, Input::Dense, {});
  Estimates wanted(kChains * kCount, {0, width * 1e-6});
  for (size_t i = 0; i < rows.size(); ++i) {
    const size_t chain = i / width / kCount;
    const auto [y, bound] = products[chain * width + i % width];
    const double u = y + given[(2 * chain + 1) * width + i % width];
    wanted[i / width].value += rows[i] * u * logistic(u);
    wanted[i / width].bound += std::abs(rows[i]) * bound * 1.1;  // SiLU's greatest slope
  }
  expect_near("products", run(false), wanted, kCount, 0);
}

// `count` distinct numbers below `limit`, in no order.
Ids some_of(Random& random, int count, int limit) {
  Ids all(limit);
  std::iota(all.begin(), all.end(), 0);
  for (int i = 0; i < count; ++i) std::swap(all[i], all[i + random.below(limit - i)]);
  all.resize(count);
  return all;
}

struct DrawCase {
  int columns;
  int pool = 0;
  bool reduced = false;
  bool adds = true;
  DType table = DType::F16;
};

void test_draw(const Device& device, const DrawCase& shape, float temperature) {
  Backend& backend = device.backend();
  Random random(3);
  const TestChains test(backend, {3, 1, 4, 2, 4}, temperature);
  const int chains = test.chains.count, columns = shape.columns;
  const int vocabulary = columns + (shape.reduced ? 50 : 0);
  const int candidates = shape.pool > 0 ? shape.pool : columns;
  const int width = round_up(96, type_info(shape.table).block_values);
  const auto table = Matrix(shape.table, vocabulary, width, random).load(backend);

  Floats logits = awkward_rows(random, test.drafts, columns);
  const Ids ids = shape.reduced ? some_of(random, columns, vocabulary) : Ids{};
  Ids pool;
  for (int c = 0; c < chains && shape.pool > 0; ++c) {
    const Ids own = some_of(random, shape.pool, columns);
    pool.insert(pool.end(), own.begin(), own.end());
  }
  Floats addition(shape.adds ? chains * candidates : 0);
  for (float& value : addition) value = static_cast<float>(random.below(3));  // ties survive

  const auto device_logits = to_device(backend, logits),
             device_addition = to_device(backend, addition);
  const auto device_ids = to_device(backend, ids), device_pool = to_device(backend, pool);
  const Buffer<float> floats(backend, chains * width), looked_up(backend, chains * width);
  Port rows(backend, width);
  for (Link link{test.chains, 0}; link.index < test.chains.longest; ++link.index) {
    backend.drafting().draw_link(
        {device_logits.data(), columns, device_ids.data(), candidates, device_pool.data(),
         device_addition.data()},
        link, test.slots(), shape.adds ? Feedback{table.get(), floats.data(), &*rows} : Feedback{});
  }

  Ids wanted, last;
  for (int c = 0; c < chains; ++c) {
    for (int j = 0; j < test.spans[c].drafts; ++j) {
      const int draft = test.spans[c].first_draft + j;
      std::vector<std::pair<int32_t, double>> entries;  // token, score
      for (int i = 0; i < candidates; ++i) {
        const int column = pool.empty() ? i : pool[c * candidates + i];
        const int32_t token = ids.empty() ? column : ids[column];
        float& logit = logits[draft * columns + column];
        if (shape.adds) logit += addition[c * candidates + i];
        entries.emplace_back(token, test.keyed(draft, logit, token));
      }
      std::ranges::sort(entries, {}, [](const auto& entry) { return entry.first; });
      const Ids order = best_first(candidates, [&](int i) { return entries[i].second; });
      wanted.push_back(entries[order[0]].first);
    }
    last.push_back(wanted.back());
  }
  expect(test.drawn(backend) == wanted, "the draws differ");
  const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  expect(std::ranges::equal(to_host(backend, device_logits, logits.size()), logits, same),
         "the logits were not added to in place");
  if (!shape.adds) return;

  backend.embed(*table, to_device(backend, last).data(), chains, 1, looked_up.data());
  const Floats embedded = to_host(backend, looked_up, chains * width);
  expect_same_bits("fed floats", to_host(backend, floats, chains * width), embedded, width);
  Estimates rounded = exactly(embedded);
  for (Estimate& each : rounded) each.bound = 0x1p-24;  // the spacing of the smallest halves
  expect_near("fed rows", rows.read(chains), rounded, width, device.epsilon());
}

}  // namespace

void add_link_cases(Cases& cases) {
  const std::pair<const char*, Kind> kinds[] = {
      {"silu", Kind::Silu}, {"gate", Kind::Gate}, {"rnn", Kind::Rnn}, {"gru", Kind::Gru}};
  for (const auto& [name, kind] : kinds) {
    cases.push_back({concat("heads/cell/", name), [kind = kind](const Device& d) {
                       test_cell(d, kind, 32, 96);
                       test_cell(d, kind, 160, 1184);
                     }});
  }
  cases.insert(cases.end(), {{"heads/cell/sigmoid",
                              [](const Device& d) { test_cell(d, Kind::Sigmoid, 1, 288); }},
                             {"heads/pool/32", [](const Device& d) { test_pool(d, 32); }},
                             {"heads/pool/288", [](const Device& d) { test_pool(d, 288); }}});

  std::vector<std::pair<std::string, DrawCase>> draws = {
      {"2048", {2048}},
      {"2049", {2049}},
      {"wide", {20011}},
      {"reduced", {.columns = 2500, .reduced = true}},
      {"bare", {.columns = 2500, .adds = false}},
      {"pool-1", {300, 1}},
      {"pool-2048", {5000, 2048}},
      {"pool-4096", {5000, 4096}}};
  for (const DType type : kSupportedTypes) {
    draws.push_back({std::string(type_info(type).name), {.columns = 75, .table = type}});
  }
  for (const auto& [name, shape] : draws) {
    cases.push_back({"heads/draw/" + name, [shape = shape](const Device& d) {
                       for (const float temperature : {0.0F, 0.7F})
                         test_draw(d, shape, temperature);
                     }});
  }
}

}  // namespace draftline::test
