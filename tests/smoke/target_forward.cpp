// The target's forward pass: against the reference, and with several sequences in one step.
#include <algorithm>
#include <cstring>

#include "reference.h"
#include "smoke.h"

namespace draftline::smoke {
namespace {

std::vector<float> evaluate(Runner& runner, const std::vector<int32_t>& tokens, int chunk) {
  Sequence sequence = runner.new_sequence(kContext, false);
  sequence.append(tokens);
  std::vector<float> logits;
  while (const int rows = std::min(chunk, sequence.length() - sequence.computed())) {
    const std::span<const float> part = runner.evaluate({&sequence, rows}, true);
    logits.insert(logits.end(), part.begin(), part.end());
  }
  return logits;
}

void check_logits(const Models& models) {
  const std::vector<int32_t> tokens = random_tokens(150, 1);
  const std::vector<float> single = evaluate(models.engine->runner(), tokens, 1);
  passed("logits are within ", models.compare(single, target_logits(models.target, tokens)),
         " of their spread");
  for (const int chunk : {7, 16, kMaxLogitRows}) {
    const std::vector<float> chunked = evaluate(models.engine->runner(), tokens, chunk);
    expect(std::memcmp(chunked.data(), single.data(), single.size() * sizeof(float)) == 0,
           "chunks of ", chunk, " rows change the logits");
  }
  passed("chunking changes no bit");
}

struct Plan {
  int prompt_length;
  bool draft_cache;
  int graph_drafts;
  int given_drafts;
  Sampling sampling;
};

// All that came of one sequence's steps.
struct Outcome {
  std::vector<int32_t> drafts, tokens;
  std::vector<uint16_t> state;
  bool operator==(const Outcome&) const = default;
};

std::vector<Outcome> run_together(Runner& runner, std::span<const Plan> plans) {
  constexpr int kSteps = 12;
  std::vector<std::unique_ptr<Sequence>> sequences;
  std::vector<Request> requests;
  for (const Plan& plan : plans) {
    Sequence& sequence = *sequences.emplace_back(
        std::make_unique<Sequence>(runner.new_sequence(kContext, plan.draft_cache)));
    sequence.append(random_tokens(plan.prompt_length, plan.prompt_length));
    if (plan.prompt_length > 1) runner.prefill({{&sequence, plan.prompt_length - 1}});
    requests.push_back(
        {&sequence, plan.sampling, random_tokens(plan.given_drafts, 0), plan.graph_drafts});
  }

  std::vector<Outcome> outcomes(plans.size());
  for (int step = 0; step < kSteps; ++step) {
    const std::vector<VerifyResult> results = runner.verify(requests);
    for (size_t i = 0; i < plans.size(); ++i) {
      const std::vector<int32_t>& drafts = results[i].drafts;
      const std::vector<int32_t>& tokens = results[i].tokens;
      sequences[i]->append(tokens);
      sequences[i]->commit(static_cast<int>(tokens.size()));
      outcomes[i].drafts.insert(outcomes[i].drafts.end(), drafts.begin(), drafts.end());
    }
  }
  for (size_t i = 0; i < plans.size(); ++i) {
    Sequence& sequence = *sequences[i];
    outcomes[i].tokens = sequence.tokens();
    outcomes[i].state = sequence.target_state();
    std::ranges::copy(sequence.draft_state(), std::back_inserter(outcomes[i].state));
  }
  return outcomes;
}

void check_batches(Runner& runner) {
  const Sampling hot{.temperature = 5, .seed = 1};
  const Sampling filtered{.temperature = 4, .top_k = 99, .repetition_penalty = 1.4F, .seed = 2};
  const std::vector<Plan> plans = {{1, false, 0, 0, {}},         {60, false, 0, 3, hot},
                                   {130, false, 0, 0, filtered}, {57, true, 7, 0, hot},
                                   {200, true, 3, 0, filtered},  {5, true, 0, 2, {}},
                                   {9, false, 0, 0, hot},        {120, true, 7, 0, Sampling{}}};
  std::vector<Outcome> alone;
  alone.reserve(plans.size());
  for (const Plan& plan : plans) alone.push_back(run_together(runner, {&plan, 1}).front());

  // None has a draft cache; all have one; some have.
  for (const auto& [first, count] : {std::pair{0, 3}, {3, 3}, {0, 8}}) {
    const auto together = run_together(runner, std::span(plans).subspan(first, count));
    for (int i = 0; i < count; ++i) {
      expect(together[i] == alone[first + i], "sequence ", first + i, " changes in a step of ",
             count);
    }
  }
  passed("sequences that share a step get the drafts, tokens and state that they get alone");
}

}  // namespace

void check(const DeviceOptions& device) {
  const Models models(device);
  check_logits(models);
  check_batches(models.engine->runner());
}

}  // namespace draftline::smoke
