// Tests the ops sample, logprobs and accept.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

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
  int32_t prompt_length = 0;
  std::vector<TokenBias> bias;
  bool keep_filtered = false;
};

Floats penalized(const Request& request) {
  Tokens seen = request.history;
  seen.insert(seen.end(), request.recent.begin(), request.recent.end());
  std::map<int32_t, int> in_reply;
  for (int i = 0; i < std::ssize(seen); ++i) in_reply[seen[i]] += i >= request.prompt_length;
  Floats logits = request.logits;
  for (const auto& [token, bias] : request.bias) {
    if (token < std::ssize(logits)) logits[token] += bias;
  }
  for (const auto& [token, count] : in_reply) {
    logits[token] = penalize(logits[token], request.sampling, count);
  }
  return logits;
}

// The definition, with a full sort and noise for every token. `kept` receives the tempered logits
// that pass the filters.
int32_t reference(const Request& request, std::map<int32_t, float>* kept = nullptr) {
  const auto& [raw, sampling, position, history, recent, allowed, prompt_length, bias, keep] =
      request;
  if (!std::ranges::all_of(raw, [](float logit) { return logit < kInfinity; })) return kNoToken;
  const Floats logits = penalized(request);
  Tokens order;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    const bool masked = !allowed.empty() && !(allowed[token / 32] >> token % 32 & 1);
    if (!masked && logits[token] > -kInfinity) order.push_back(token);
  }
  if (order.empty()) return kNoToken;
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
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
    if (kept) (*kept)[order[i]] = cooled[i];
    const float noise = gumbel(noise_bits(noise_key(sampling.seed, position), order[i]));
    winner = std::max(winner, rank_of(cooled[i] + noise, order[i]));
  }
  return token_of(winner);
}

// An entry for each run of equal tokens.
std::vector<TokenCount> runs_in(const Tokens& tokens, int prompt_length) {
  std::vector<TokenCount> runs;
  for (int i = 0; i < std::ssize(tokens); ++i) {
    if (runs.empty() || runs.back().token != tokens[i]) runs.push_back({tokens[i], 0});
    runs.back().in_reply += i >= prompt_length;
  }
  return runs;
}

// Rows fill the slots in reverse. `left` receives the logits as sampling left them.
Tokens sample(Backend& backend, std::span<const Request> requests, int32_t fallback = kNoToken,
              Floats* left = nullptr) {
  const int rows = static_cast<int>(requests.size());
  Floats logits;
  std::vector<SamplingRow> sampling_rows;
  std::vector<Buffer<TokenCount>> histories;
  std::vector<Buffer<int32_t>> lists;
  std::vector<Buffer<uint32_t>> masks;
  std::vector<Buffer<TokenBias>> biases;
  for (const Request& request : requests) {
    logits.insert(logits.end(), request.logits.begin(), request.logits.end());
    const std::vector<TokenCount> history = runs_in(request.history, request.prompt_length);
    sampling_rows.push_back(
        {request.sampling, request.position, rows - 1 - static_cast<int>(sampling_rows.size()),
         histories.emplace_back(to_device(backend, history)).data(),
         lists.emplace_back(to_device(backend, request.recent)).data(),
         static_cast<int32_t>(history.size()), static_cast<int32_t>(request.recent.size()),
         masks.emplace_back(to_device(backend, request.allowed)).data(),
         request.prompt_length - static_cast<int32_t>(request.history.size()), 0,
         biases.emplace_back(to_device(backend, request.bias)).data(),
         static_cast<int32_t>(request.bias.size()), request.keep_filtered});
  }
  const auto device_logits = to_device(backend, logits);
  const auto device_sampling_rows = to_device(backend, sampling_rows);
  const auto slots = to_device(backend, Tokens(rows, -7));
  backend.sample(device_logits.data(), rows, static_cast<int>(logits.size() / rows),
                 device_sampling_rows.data(), slots.data(), fallback);
  Tokens tokens = to_host(backend, slots, rows);
  std::ranges::reverse(tokens);
  if (left) *left = to_host(backend, device_logits, logits.size());
  return tokens;
}

// Rows take turns at being flat, peaked, tied, partly or wholly unusable, and masked.
Request make_request(Random& random, int row, int vocabulary, const Sampling& sampling) {
  Request request{random.normals(vocabulary, row % 2 ? 0.7F : 4), sampling, random.below(100'000)};
  request.sampling.seed = random.bits();
  for (float& logit : request.logits) {
    if (row % 3 == 1) logit = std::round(logit);
    if (row % 12 == 4) logit = std::min(logit, random.below(2) ? 0.0F : -0.0F);
    if (row % 5 == 2 && random.below(3) == 0) logit = -kInfinity;
    if (row == 9) logit = -kInfinity;
  }
  if (row == 8) request.logits.back() = kNan;
  if (row == 20) request.logits[random.below(vocabulary)] = -kNan;  // the row is also masked
  if (row == 10) request.logits[random.below(vocabulary)] = kInfinity;
  if (row == 11) request.logits.back() = 100;
  for (int word = 0; row % 7 == 6 && word < ceil_div(vocabulary, 32); ++word) {
    request.allowed.push_back(row == 13 ? 0 : random.bits() & random.bits());
  }
  // The likeliest tokens, some of them repeated within a list and across the two.
  const float high = row % 2 ? 1 : 6;
  for (int32_t token = 0; sampling.penalizes() && token < vocabulary; ++token) {
    if (request.logits[token] < high && vocabulary > 5) continue;
    request.history.insert(request.history.end(), random.below(3), token);
    if (request.recent.size() < 12)
      request.recent.insert(request.recent.end(), random.below(3), token);
  }
  request.prompt_length = random.below(static_cast<int>(request.history.size()) + 2);
  return request;
}

// Biases every few tokens, some past the vocabulary, and bans some.
void add_bias(Random& random, Request& request) {
  const int end = static_cast<int>(request.logits.size()) + 2;
  for (int32_t token = random.below(3); token < end; token += 1 + random.below(1 + end / 400)) {
    const float bias =
        random.below(4) == 0 ? -kInfinity : 0.25F * static_cast<float>(random.below(41) - 20);
    request.bias.push_back({token, bias});
  }
}

void test_sample(const TestDevice& device, std::span<const Sampling> samplings,
                 bool biased = false) {
  Random random(1);
  for (const auto& [vocabulary, rows] : {std::pair{1, 14}, {5, 128}, {1003, 70}, {50'021, 4}}) {
    std::vector<Request> requests;
    Tokens wanted;
    for (int row = 0; row < rows; ++row) {
      requests.push_back(make_request(random, row, vocabulary, samplings[row % samplings.size()]));
      if (biased && row % 5 != 4) add_bias(random, requests.back());
      wanted.push_back(reference(requests.back()));
    }
    Tokens replaced = wanted;
    std::ranges::replace(replaced, kNoToken, 0);
    expect(sample(device.backend(), requests, 0) == replaced, "a fallback was not used");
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

void test_keep_filtered(const TestDevice& device) {
  Random random(3);
  constexpr int kVocabulary = 5003;
  const Sampling samplings[] = {
      {0.8F}, {2, 7}, {1, 0, 0.6071F}, {2, 0, 1, 0.3F}, {2, 40, 0.9513F, 0.4F, 1.2F}, {3, 1}};
  std::vector<Request> requests;
  for (int row = 0; row < 12; ++row) {
    // The first six rows are masked.
    requests.push_back(make_request(random, row < 6 ? 6 : 0, kVocabulary, samplings[row % 6]));
    requests.back().keep_filtered = true;
  }
  Floats left;
  const Tokens got = sample(device.backend(), requests, kNoToken, &left);
  for (size_t row = 0; row < requests.size(); ++row) {
    std::map<int32_t, float> kept;
    expect(got[row] == reference(requests[row], &kept), "row ", row, " drew another token");
    for (int32_t token = 0; token < kVocabulary; ++token) {
      const float logit = left[row * kVocabulary + token];
      expect(kept.contains(token) ? std::abs(logit - kept[token]) < 1e-5F : std::isnan(logit),
             "row ", row, " was left with ", logit, " for token ", token);
    }
  }
}

void test_frequencies(const TestDevice& device) {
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

// Returns each row's wanted entries. Row r's drawn token is tokens[r].
std::vector<std::vector<Logprob>> logprobs(Backend& backend, std::span<const Request> requests,
                                           Tokens tokens, const std::vector<int>& wanted) {
  const int rows = static_cast<int>(requests.size());
  Floats logits;
  std::vector<SamplingRow> sampling_rows;
  for (int row = 0; row < rows; ++row) {
    logits.insert(logits.end(), requests[row].logits.begin(), requests[row].logits.end());
    sampling_rows.push_back({.slot = rows - 1 - row, .logprob_count = wanted[row]});
  }
  tokens.resize(rows);
  std::ranges::reverse(tokens);
  const auto device_logits = to_device(backend, logits);
  const auto device_sampling_rows = to_device(backend, sampling_rows);
  const auto device_tokens = to_device(backend, tokens);
  const Buffer<Logprobs> out(backend, rows);
  backend.logprobs(device_logits.data(), rows, static_cast<int>(logits.size() / rows),
                   device_sampling_rows.data(), device_tokens.data(), out.data());
  std::vector<std::vector<Logprob>> entries;
  for (const Logprobs& row : to_host(backend, out, rows)) {
    entries.emplace_back(row.entries, row.entries + wanted[entries.size()]);
  }
  return entries;
}

// The definition, with a full sort and a log-softmax in double precision.
void expect_logprobs(const Floats& logits, int32_t sampled, const std::vector<Logprob>& got) {
  Tokens order;
  for (int32_t token = 0; sampled != kNoToken && token < std::ssize(logits); ++token) {
    if (!std::isnan(logits[token])) order.push_back(token);
  }
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  double total = 0;
  for (const int32_t token : order) total += std::exp(double{logits[token]});
  order.insert(order.begin(), sampled);
  order.resize(got.size(), -1);
  for (size_t i = 0; i < got.size(); ++i) {
    expect(got[i].token == order[i], "entry ", i, " is token ", got[i].token, ", not ", order[i]);
    if (order[i] < 0) continue;
    const double value = got[i].logprob;
    const double wanted = logits[order[i]] - std::log(total);
    expect(value == wanted || std::abs(value - wanted) < 2e-5, "entry ", i, " has ", value,
           ", not ", wanted);
  }
}

void test_logprobs(const TestDevice& device) {
  Random random(2);
  for (const auto& [vocabulary, rows] : {std::pair{1, 4}, {5, 128}, {1003, 44}, {50'021, 8}}) {
    std::vector<Request> requests;
    Tokens sampled;
    std::vector<int> wanted;
    for (int row = 0; row < rows; ++row) {
      // Of the kinds of row, the first eight have some ordinary logit.
      Floats& logits = requests.emplace_back(make_request(random, row % 8, vocabulary, {})).logits;
      // A mask leaves NaNs.
      if (row % 5 == 2) logits[random.below(vocabulary)] = kNan;
      sampled.push_back(random.below(vocabulary));
      logits[sampled.back()] = 0.5F;
      if (row % 9 == 3) sampled.back() = kNoToken;
      wanted.push_back((1 + kMaxTopLogprobs + 7 * row) % (2 + kMaxTopLogprobs));
    }
    const auto all = logprobs(device.backend(), requests, sampled, wanted);
    for (int row = 0; row < rows; ++row)
      expect_logprobs(requests[row].logits, sampled[row], all[row]);
    const auto same = [](const Logprob& a, const Logprob& b) {
      return a.token == b.token &&
             (a.token == kNoToken || bits_of(a.logprob) == bits_of(b.logprob));
    };
    for (const auto& backend : device.backends) {
      for (const int count : {rows, 1, 3}) {
        const auto some = logprobs(*backend, std::span(requests).first(count), sampled, wanted);
        for (int row = 0; row < count; ++row) {
          expect(std::ranges::equal(some[row], all[row], same), "vocabulary ", vocabulary, ", row ",
                 row, " of ", count, " has other bits");
        }
      }
    }
  }
}

// Slices of many lengths, with the first wrong draft at every place.
void test_accept(const TestDevice& device) {
  Backend& backend = device.backend();
  for (const int rows : {1, 2, 8, 17, 40}) {
    for (int right = 0; right < rows; ++right) {
      // A slice with no drafts follows, whose token happens to equal the last draw before it.
      const std::vector<SequenceSlice> slices{
          {nullptr, 0, 3, 9}, {nullptr, 3, rows, 0}, {nullptr, 3 + rows, 1, 4}};
      Tokens tokens(rows + 4);
      Tokens sampled(rows + 4);
      for (int row = 0; row < rows + 4; ++row) sampled[row] = (tokens[row] = 100 + row) + 1;
      if (right < rows - 1) sampled[3 + right] = 0;
      if (right < rows - 1 && right % 3 == 1) sampled[3 + right] = tokens[4 + right] = kNoToken;

      const auto device_slices = to_device(backend, slices);
      const auto device_tokens = to_device(backend, tokens);
      const auto device_sampled = to_device(backend, sampled);
      const Buffer<Row> device_rows(backend, rows + 4);
      const auto accepted = to_device(backend, Tokens(3, -1));
      backend.accept({rows + 4, 3, std::max(rows, 3), device_rows.data(), device_slices.data()},
                     device_tokens.data(), device_sampled.data(), accepted.data());
      const Tokens got = to_host(backend, accepted, 3);
      expect(got == Tokens{2, right, 0}, "accepted ", got[0], ", ", got[1], ", ", got[2],
             ", not 2, ", right, ", 0");
    }
  }
}

}  // namespace

void add_sampling_cases(Cases& cases) {
  const auto add = [&](const char* name, const std::vector<Sampling>& samplings) {
    cases.push_back(
        {concat("sample/", name), [=](const TestDevice& d) { test_sample(d, samplings); }});
  };
  add("greedy", {{}});
  add("temperature", {{0.8F}, {5}, {1e-30F}});
  add("top-k", {{1.5F, 3}, {3, 40}, {1, 1}, {5, 700}, {1, 100'000}});
  add("top-p", {{1, 0, 0.9137F}, {2, 0, 0.3071F}, {1, 0, 1e-6F}});
  add("min-p", {{2, 0, 1, 0.3F}, {1, 0, 1, 0.02F}, {1, 0, 1, 1}});
  add("penalty", {{0, 0, 1, 0, 1.3F}, {0.7F, 0, 1, 0, 1.3F}, {0, 0, 1, 0, 0.8F}});
  add("presence and frequency",
      {{.presence_penalty = 1.5F},
       {.frequency_penalty = 0.9F},
       {.temperature = 0.7F, .presence_penalty = -0.4F, .frequency_penalty = 2},
       {.repetition_penalty = 1.2F, .presence_penalty = 0.3F, .frequency_penalty = -0.6F}});
  add("everything", {{2, 20, 0.7031F, 0.1F, 1.2F}, {}, {0.7F, 50, 0.9513F, 0.05F, 1.1F}});
  cases.push_back({"sample/bias", [](const TestDevice& d) {
                     const Sampling samplings[] = {{}, {0.7F, 0, 1, 0, 1.3F}, {2, 20}};
                     test_sample(d, samplings, true);
                   }});
  cases.push_back({"sample/keep filtered", test_keep_filtered});
  cases.push_back({"sample/frequencies", test_frequencies});
  cases.push_back({"logprobs", test_logprobs});
  cases.push_back({"accept", test_accept});
}

}  // namespace draftline::test
