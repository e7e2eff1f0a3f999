// max_from_step, top_k, score_edges and walk. All but the edges have one right answer, bit for bit.
#include <string_view>

#include "checks.h"
#include "draft_sequences.h"

namespace draftline::test {
namespace {

void test_max(const TestDevice& device) {
  constexpr int kColumns = 777;
  Backend& backend = device.backend();
  Random random(1);
  const TestSequences test(backend, {9, 1, 2, 15});
  const Floats logits = awkward_rows(random, test.drafts, kColumns);
  const auto device_logits = to_device(backend, logits);
  const Buffer<float> out(backend, 4 * kColumns);
  for (const int from : {0, 1, 3}) {
    backend.drafting().max_from_step(device_logits.data(), kColumns, {test.sequences, from},
                                     out.data());
    Floats wanted(4 * kColumns, -kInfinity);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const DraftSequence span = test.spans[i / kColumns];
      for (int j = from; j < span.drafts; ++j) {
        wanted[i] = std::fmax(wanted[i], logits[(span.first_draft + j) * kColumns + i % kColumns]);
      }
    }
    expect(to_host(backend, out, wanted.size()) == wanted, "the maxima differ from step ", from);
  }
}

void test_top_k(const TestDevice& device, int columns, int k) {
  constexpr int kRows = 8;
  Random random(2);
  Floats logits = awkward_rows(random, kRows, columns);
  std::sort(logits.begin() + 6 * columns, logits.begin() + 7 * columns);  // the best lie together
  Ids wanted_ids;
  Floats wanted_values;
  for (int r = 0; r < kRows; ++r) {
    const Ids order = best_first(columns, [&](int i) { return logits[r * columns + i]; });
    for (int i = 0; i < k; ++i) {
      wanted_ids.push_back(order[i]);
      wanted_values.push_back(logits[r * columns + order[i]]);
    }
  }
  for (const auto& backend : device.backends) {
    const auto device_logits = to_device(*backend, logits);
    const Buffer<int32_t> ids(*backend, kRows * k);
    const Buffer<float> values(*backend, kRows * k);
    backend->drafting().top_k(device_logits.data(), kRows, columns, k, ids.data(), values.data());
    expect(to_host(*backend, ids, kRows * k) == wanted_ids, "the ids differ");
    expect_same_bits("values", to_host(*backend, values, kRows * k), wanted_values, k);
  }
}

void test_edges(const TestDevice& device, int count, int rank) {
  Backend& backend = device.backend();
  Random random(3);
  const TestSequences test(backend, {2, 4, 1});
  const Floats values = random.normals(test.drafts * count);
  const Floats hidden = random.normals(test.drafts * rank), anchors = random.normals(3 * rank);
  const Floats from = random.normals(values.size() * rank), to = random.normals(from.size());
  const Buffer<float> inputs[] = {to_device(backend, values), to_device(backend, hidden),
                                  to_device(backend, anchors), to_device(backend, from),
                                  to_device(backend, to)};
  Estimates wanted(3 * 4 * count * count);  // the steps that a sequence lacks stay zero
  const Buffer<float> scores(backend, wanted.size());
  backend.drafting().score_edges({count, rank, inputs[0].data(), inputs[1].data(), inputs[2].data(),
                                  inputs[3].data(), inputs[4].data()},
                                 test.sequences, {scores.data(), {3, 4, count, count}});

  for (int i = 0; i < std::ssize(wanted); ++i) {
    const int b = i % count, a = i / count % count, j = i / count / count % 4;
    const int c = i / count / count / 4, draft = test.spans[c].first_draft + j;
    if (j >= test.spans[c].drafts) continue;
    const float* before = j == 0 ? &anchors[c * rank] : &from[((draft - 1) * count + a) * rank];
    wanted[i] = {values[draft * count + b], rank * 1e-6};
    for (int r = 0; r < rank; ++r) {
      wanted[i].value +=
          double{before[r]} * hidden[draft * rank + r] * to[(draft * count + b) * rank + r];
    }
  }
  expect_near("edges", to_host(backend, scores, wanted.size()), wanted, count, 0);
}

void test_walk(const TestDevice& device, int count, float temperature) {
  Backend& backend = device.backend();
  Random random(4);
  const TestSequences test(backend, {15, 1, 7, 15, 12, 15}, temperature);
  const Floats scores = awkward_rows(random, 6 * 15 * count, count);
  Ids ids(test.drafts * count);
  for (int32_t& id : ids) id = random.below(150'000);
  const auto device_scores = to_device(backend, scores);
  const auto device_ids = to_device(backend, ids);
  backend.drafting().walk({device_scores.data(), {6, 15, count, count}}, device_ids.data(), count,
                          test.sequences, test.slots());

  Ids wanted;
  for (int c = 0; c < 6; ++c) {
    for (int j = 0, taken = 0; j < test.spans[c].drafts; ++j) {
      const int draft = test.spans[c].first_draft + j;
      const float* row = &scores[((c * 15 + j) * count + taken) * count];
      taken = best_first(
          count, [&](int i) { return test.keyed(draft, row[i], ids[draft * count + i]); })[0];
      wanted.push_back(ids[draft * count + taken]);
    }
  }
  expect(test.sampled(backend) == wanted, "the paths differ");
}

void expect_refusal(std::string_view message, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    expect(std::string_view(error.what()).find(message) != std::string_view::npos, error.what());
    return;
  }
  expect(false, "no refusal: ", message);
}

// Each lattice is dense and fits its buffer, so only the guard can notice.
void test_guards(const TestDevice& device) {
  Backend& backend = device.backend();
  DraftOps& ops = backend.drafting();
  const TestSequences test(backend, {3, 2});
  const Buffer<float> floats(backend, 4096);
  const Buffer<int32_t> ids(backend, 4096);
  float* f = floats.data();
  for (const std::array<int, 4>& shape : {std::array{1, 3, 4, 4},
                                          {3, 3, 4, 4},
                                          {2, 2, 4, 4},
                                          {2, 4, 4, 4},
                                          {2, 3, 5, 4},
                                          {2, 3, 4, 3},
                                          {3, 2, 4, 4},
                                          {2, 3, 2, 8}}) {
    expect_refusal("call for [2, 3, 4, 4]",
                   [&] { ops.walk({f, shape}, ids.data(), 4, test.sequences, test.slots()); });
    expect_refusal("call for [2, 3, 4, 4]",
                   [&] { ops.score_edges({4, 32, f, f, f, f, f}, test.sequences, {f, shape}); });
  }
  expect(test.sampled(backend) == Ids(5, -1), "a refused walk wrote tokens");
  expect_refusal("top 0 of 9", [&] { ops.top_k(f, 1, 9, 0, ids.data(), f); });
  expect_refusal("top 10 of 9", [&] { ops.top_k(f, 1, 9, 10, ids.data(), f); });
}

}  // namespace

void add_draft_selector_cases(Cases& cases) {
  cases.insert(cases.end(),
               {{"heads/max", test_max},
                {"heads/guards", test_guards},
                {"heads/edges/3", [](const TestDevice& d) { test_edges(d, 3, 32); }},
                {"heads/edges/19", [](const TestDevice& d) { test_edges(d, 19, 288); }}});
  for (const auto& [columns, k] : {std::pair{1, 1},
                                   {13, 13},
                                   {509, 1},
                                   {509, 12},
                                   {509, 508},
                                   {20011, 16},
                                   {20011, 2048},
                                   {40003, kMaxTopK}}) {
    cases.push_back(
        {concat("heads/top_k/", k, "-of-", columns),
         [columns = columns, k = k](const TestDevice& d) { test_top_k(d, columns, k); }});
  }
  for (const int count : {1, 5, 16, 41}) {
    cases.push_back({concat("heads/walk/", count), [=](const TestDevice& d) {
                       for (const float temperature : {0.0F, 0.7F})
                         test_walk(d, count, temperature);
                     }});
  }
}

}  // namespace draftline::test
