// Logprobs of prompts and replies, against the log-softmax of whole logits.
#include <cmath>

#include "replies.h"

namespace draftline::smoke {
namespace {

// [tokens][vocabulary]
std::vector<float> logits_of(const std::shared_ptr<Engine>& engine, const Tokens& tokens) {
  Session session(engine, {});
  std::vector<float> logits(tokens.size() * kVocabulary);
  for (size_t first = 0; first < tokens.size(); first += kMaxLogitRows) {
    const size_t rows = std::min<size_t>(kMaxLogitRows, tokens.size() - first);
    session.eval(std::span(tokens).subspan(first, rows),
                 std::span(logits).subspan(first * kVocabulary, rows * kVocabulary));
  }
  return logits;
}

std::vector<double> row_of(const std::vector<float>& logits, size_t row) {
  const auto own = std::span(logits).subspan(row * kVocabulary, kVocabulary);
  return {own.begin(), own.end()};
}

void expect_row(const std::vector<Logprob>& entries, int32_t token,
                const std::vector<double>& logits) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  expect(entries.size() >= 2 && entries[0].token == token, "a row is of another token");
  expect(logits[entries[1].token] == std::ranges::max(logits), "the best token is not first");
  for (const auto& [id, logprob] : entries) {
    const double wanted = logits[id] - std::log(total);
    expect(std::abs(logprob - wanted) < 1e-4, "token ", id, " has ", logprob, ", not ", wanted);
  }
}

GenerationOptions scoring(int first = 1, int max_tokens = 0) {
  return {.max_tokens = max_tokens, .prompt_alternatives = 2, .first_scored = first};
}

void check_prompts(const DeviceOptions& device, Family family) {
  const Models models(device, Head::None, {}, family, family);
  const auto& engine = models.engine;
  const SessionOptions drafting{.source = DraftSource::Model, .draft_tokens = 3};
  const Tokens prompt = random_tokens(200, 1);
  const std::vector<float> logits = logits_of(engine, prompt);
  const auto session = std::make_shared<Session>(engine, drafting);
  const Scores all = generate(session, prompt, scoring())->take_prompt_logprobs();
  expect(all.size() == prompt.size() - 1, all.size(), " tokens were scored");
  for (size_t i = 0; i < all.size(); ++i) expect_row(all[i], prompt[i + 1], row_of(logits, i));
  const auto part = [&](int first, int length) {
    return Scores(all.begin() + first - 1, all.begin() + length - 1);
  };

  // The session has computed this prompt already.
  const Tokens reply = generate(engine, {}, prompt, {8})->take_tokens();
  for (const int first : {190, 200, 1}) {
    const auto again = generate(session, prompt, scoring(first, 8));
    expect(same_bits(again->take_prompt_logprobs(), part(first, 200)), "reuse changes the scores");
    expect(again->stats().reused_tokens < first, "tokens that were scored count as reused");
    expect(again->take_tokens() == reply, "scoring changes the reply");
  }

  // The small cache makes requests wait and be preempted.
  constexpr std::pair<int, int> kParts[] = {{1, 200},   {1, 1}, {1, 30},
                                            {140, 190}, {2, 2}, {1, 129}};
  for (const auto& [padded, cache] : {std::pair{true, 4096}, {false, 320}}) {
    Scheduler scheduler(engine, {.concurrency = 4, .cache_tokens = cache, .padded = padded},
                        drafting);
    const auto beside = scheduler.submit(prompt, {8});
    std::vector<std::shared_ptr<Generation>> batch;
    for (const auto& [first, length] : kParts) {
      batch.push_back(
          scheduler.submit(std::span(prompt).first(length), scoring(first, length % 3)));
    }
    drain(scheduler);
    for (size_t i = 0; i < batch.size(); ++i) {
      expect(
          batch[i]->finish() == Finish::Length &&
              same_bits(batch[i]->take_prompt_logprobs(), part(kParts[i].first, kParts[i].second)),
          "batching changes the scores of prompt ", i);
    }
    expect(beside->take_tokens() == reply && beside->take_prompt_logprobs().empty(),
           "scoring reaches another request");
  }
  passed("prompt logprobs, alone, reused and batched");
}

void check_limits(const DeviceOptions& device) {
  Weights weights = random_target();
  std::fill_n(&weights["token_embd"].values[size_t{kWidth} * 9], kWidth, NAN);
  const auto engine = load_engine(device, *target_file(weights));
  const auto broken = generate(engine, {}, {1, 2, 9, 3, 4}, scoring());
  expect(broken->finish() == Finish::NotFinite && broken->take_prompt_logprobs().size() == 2,
         "a NaN in the prompt was scored");
  expect(generate(engine, {4}, {1, 2, 3, 4}, scoring())->take_prompt_logprobs().size() == 3,
         "a prompt that fills the context was not scored");
  expect_fault(Fault::Context, "a longer one",
               [&] { generate(engine, {3}, {1, 2, 3, 4}, scoring()); });
  for (const int first : {0, 3}) {
    expect_fault(Fault::Argument, "a bad start",
                 [&] { generate(engine, {}, {1, 2}, scoring(first)); });
  }
}

void check_modes(const DeviceOptions& device) {
  constexpr int kTopK = 4, kBiased = 3;
  constexpr float kTemperature = 2, kBias = 2.5F;
  const Models models(device);
  const Tokens prompt = random_tokens(5, 2);
  for (const auto mode : {LogprobsMode::Raw, LogprobsMode::Penalized, LogprobsMode::Sampled}) {
    const auto generation =
        generate(models.engine, {.source = DraftSource::Model, .draft_tokens = 3}, prompt,
                 {.max_tokens = 20,
                  .sampling = {.temperature = kTemperature, .top_k = kTopK},
                  .alternatives = 6,
                  .constraint = std::make_shared<ToyGrammar>(),
                  .logit_bias = {{kBiased, kBias}},
                  .logprobs_mode = mode});
    const Tokens reply = generation->take_tokens();
    const Scores scores = generation->take_logprobs();
    const std::vector<float> logits = logits_of(models.engine, generation->session().tokens());
    for (size_t i = 0; i < reply.size(); ++i) {
      std::vector<double> row = row_of(logits, prompt.size() - 1 + i);
      for (int32_t token = 0; mode != LogprobsMode::Raw && token < kVocabulary; ++token) {
        row[token] += token == kBiased ? kBias : 0;
        if (!ToyGrammar::allows(std::span(reply).first(i), token)) row[token] = -HUGE_VAL;
      }
      if (mode == LogprobsMode::Sampled) {
        std::vector<double> sorted = row;
        std::ranges::sort(sorted, std::greater());
        for (double& logit : row)
          logit = logit < sorted[kTopK - 1] ? -HUGE_VAL : logit / kTemperature;
      }
      expect_row(scores.at(i), reply[i], row);
    }
  }
  passed("raw, penalized and as-sampled logprobs");
}

}  // namespace

void check(const DeviceOptions& device) {
  check_prompts(device, Family::Qwen3);
  check_prompts(device, Family::Gemma4);  // whose sliding windows cannot always be rewound
  check_limits(device);
  check_modes(device);
}

}  // namespace draftline::smoke
