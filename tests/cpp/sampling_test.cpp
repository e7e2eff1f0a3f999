// sample and accept
#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "data.h"
#include "harness.h"

namespace draftline::test {
namespace {

using Tokens = std::vector<int32_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Request {
  Floats logits;
  Sampling sampling;
  int32_t position = 0;
  Tokens history, recent;
  std::vector<uint32_t> allowed;
};

// The definition, with a full sort and noise for every token.
int32_t reference(Request request) {
  auto& [logits, sampling, position, history, recent, allowed] = request;
  std::set<int32_t> seen(history.begin(), history.end());
  seen.insert(recent.begin(), recent.end());
  for (const int32_t token : seen) {
    logits[token] = penalize(logits[token], sampling.repetition_penalty);
  }
  Tokens order;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    const bool masked = !allowed.empty() && !(allowed[token / 32] >> token % 32 & 1);
    if (!masked && !std::isnan(logits[token])) order.push_back(token);
  }
  if (order.empty()) return 0;
  const Floats& scores = logits;
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return scores[a] > scores[b]; });
  if (sampling.temperature == 0) return order[0];

  if (sampling.top_k > 0) order.resize(std::min<size_t>(order.size(), sampling.top_k));
  Floats cooled;
  double total = 0;
  for (const int32_t token : order) {
    cooled.push_back(tempered(logits[token], logits[order[0]], sampling.temperature));
    total += std::exp(double{cooled.back()});
  }
  uint64_t winner = 0;
  double before = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    const double weight = std::exp(double{cooled[i]});
    if (i > 0 && sampling.top_p < 1 && before >= sampling.top_p * total) break;
    if (weight < sampling.min_p) break;
    before += weight;
    const float noise = gumbel(noise_bits(noise_key(sampling.seed, position), order[i]));
    winner = std::max(winner, rank_of(cooled[i] + noise, order[i]));
  }
  return token_of(winner);
}

// Rows fill the slots in reverse.
Tokens sample(Backend& backend, std::span<const Request> requests) {
  const int rows = static_cast<int>(requests.size());
  Floats logits;
  std::vector<Draw> draws;
  std::vector<Buffer<int32_t>> lists;
  std::vector<Buffer<uint32_t>> masks;
  for (const Request& request : requests) {
    logits.insert(logits.end(), request.logits.begin(), request.logits.end());
    draws.push_back({request.sampling, request.position, rows - 1 - static_cast<int>(draws.size()),
                     lists.emplace_back(to_device(backend, request.history)).data(),
                     lists.emplace_back(to_device(backend, request.recent)).data(),
                     static_cast<int32_t>(request.history.size()),
                     static_cast<int32_t>(request.recent.size()),
                     masks.emplace_back(to_device(backend, request.allowed)).data()});
  }
  const auto device_logits = to_device(backend, logits);
  const auto device_draws = to_device(backend, draws);
  const auto slots = to_device(backend, Tokens(rows, -1));
  backend.sample(device_logits.data(), rows, static_cast<int>(logits.size() / rows),
                 device_draws.data(), slots.data());
  Tokens tokens = to_host(backend, slots, rows);
  std::ranges::reverse(tokens);
  return tokens;
}

// Rows take turns at being flat, peaked, tied, partly or wholly unusable, and masked.
Request make_request(Random& random, int row, int vocabulary, const Sampling& sampling) {
  Request request{random.normals(vocabulary, row % 2 ? 0.7F : 4), sampling, random.below(100'000)};
  request.sampling.seed = random.bits();
  for (float& logit : request.logits) {
    if (row % 3 == 1) logit = std::round(logit);
    if (row % 12 == 4) logit = std::min(logit, random.below(2) ? 0.0F : -0.0F);
    if (row % 5 == 2 && random.below(3) == 0) logit = random.below(2) ? kNan : -kInfinity;
    if (row == 8) logit = kNan;
    if (row == 9) logit = random.below(2) ? kNan : -kInfinity;
  }
  if (row == 10) request.logits[random.below(vocabulary)] = kInfinity;
  if (row == 11) request.logits.back() = 100;
  for (int word = 0; row % 7 == 6 && word < ceil_div(vocabulary, 32); ++word) {
    request.allowed.push_back(row == 13 ? 0 : random.bits() & random.bits());
  }
  // The likeliest tokens, some of them repeated within a list and across the two.
  const float high = row % 2 ? 1 : 6;
  for (int32_t token = 0; sampling.repetition_penalty != 1 && token < vocabulary; ++token) {
    if (request.logits[token] < high && vocabulary > 5) continue;
    request.history.insert(request.history.end(), random.below(3), token);
    if (request.recent.size() < 12)
      request.recent.insert(request.recent.end(), random.below(3), token);
  }
  return request;
}

void test_sample(const Device& device, std::span<const Sampling> samplings) {
  Random random(1);
  for (const auto& [vocabulary, rows] : {std::pair{1, 14}, {5, 128}, {1003, 70}, {50'021, 4}}) {
    std::vector<Request> requests;
    Tokens wanted;
    for (int row = 0; row < rows; ++row) {
      requests.push_back(make_request(random, row, vocabulary, samplings[row % samplings.size()]));
      wanted.push_back(reference(requests.back()));
    }
    for (const auto& backend : device.backends) {
      for (const int count : {rows, 1, 3}) {
        const Tokens got = sample(*backend, std::span(requests).first(count));
        for (int row = 0; row < count; ++row) {
          expect(got[row] == wanted[row], "vocabulary ", vocabulary, ", row ", row, " of ", count,
                 " drew ", got[row], ", not ", wanted[row]);
        }
      }
    }
  }
}

void test_frequencies(const Device& device) {
  constexpr double kProbabilities[] = {0.1, 0.6, 0.3};
  const int draws = device.brief ? 500 : 100'000;
  constexpr int kRows = 125;
  std::vector<Request> requests(kRows, {.sampling = {.temperature = 0.5F, .seed = 7}});
  for (Request& request : requests) {
    for (const double p : kProbabilities) request.logits.push_back(0.5 * std::log(p));
  }
  int counts[3] = {};
  for (int position = 0; position < draws;) {
    for (Request& request : requests) request.position = position++;
    for (const int32_t token : sample(device.backend(), requests)) {
      expect(token >= 0 && token < 3, "drew ", token);
      ++counts[token];
    }
  }
  for (int token = 0; token < 3; ++token) {
    const double p = kProbabilities[token];
    expect(std::abs(counts[token] - p * draws) < 4 * std::sqrt(draws * p * (1 - p)), "token ",
           token, " was drawn ", counts[token], " times in ", draws, ", at probability ", p);
  }
}

// Segments of many lengths, with the first wrong draft at every place.
void test_accept(const Device& device) {
  Backend& backend = device.backend();
  for (const int rows : {1, 2, 8, 17, 40}) {
    for (int right = 0; right < rows; ++right) {
      // A segment with no drafts follows, whose token happens to equal the last draw before it.
      const std::vector<Segment> segments{
          {nullptr, 0, 3, 9}, {nullptr, 3, rows, 0}, {nullptr, 3 + rows, 1, 4}};
      Tokens tokens(rows + 4);
      Tokens drawn(rows + 4);
      for (int row = 0; row < rows + 4; ++row) drawn[row] = (tokens[row] = 100 + row) + 1;
      if (right < rows - 1) drawn[3 + right] = 0;

      const auto device_segments = to_device(backend, segments);
      const auto device_tokens = to_device(backend, tokens);
      const auto device_drawn = to_device(backend, drawn);
      const Buffer<Row> device_rows(backend, rows + 4);
      const auto accepted = to_device(backend, Tokens(3, -1));
      backend.accept({rows + 4, 3, std::max(rows, 3), device_rows.data(), device_segments.data()},
                     device_tokens.data(), device_drawn.data(), accepted.data());
      const Tokens got = to_host(backend, accepted, 3);
      expect(got == Tokens{2, right, 0}, "accepted ", got[0], ", ", got[1], ", ", got[2],
             ", not 2, ", right, ", 0");
    }
  }
}

}  // namespace

void add_sampling_cases(Cases& cases) {
  const auto add = [&](const char* name, const std::vector<Sampling>& samplings) {
    cases.push_back({concat("sample/", name), [=](const Device& d) { test_sample(d, samplings); }});
  };
  add("greedy", {{}});
  add("temperature", {{0.8F}, {5}, {1e-30F}});
  add("top-k", {{1.5F, 3}, {3, 40}, {1, 1}, {5, 700}, {1, 100'000}});
  add("top-p", {{1, 0, 0.9137F}, {2, 0, 0.3071F}, {1, 0, 1e-6F}});
  add("min-p", {{2, 0, 1, 0.3F}, {1, 0, 1, 0.02F}, {1, 0, 1, 1}});
  add("penalty", {{0, 0, 1, 0, 1.3F}, {0.7F, 0, 1, 0, 1.3F}, {0, 0, 1, 0, 0.8F}});
  add("everything", {{2, 20, 0.7031F, 0.1F, 1.2F}, {}, {0.7F, 50, 0.9513F, 0.05F, 1.1F}});
  cases.push_back({"sample/frequencies", test_frequencies});
  cases.push_back({"accept", test_accept});
}

}  // namespace draftline::test
