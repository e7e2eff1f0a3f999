// The whole loop: drafted generation gives the tokens and state of plain generation.
#include <numeric>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kPromptTokens = 20;
constexpr int kReplyTokens = 300;
constexpr int kDrafts = kBlockSize - 1;

struct Run {
  std::vector<int32_t> tokens;  // with the prompt
  std::vector<uint16_t> state;
  int drafted, accepted;
};

Run generate(const Models& models, const SessionOptions& options, const Sampling& sampling) {
  const auto session = std::make_shared<Session>(models.engine, options);
  Generation generation(session, random_tokens(kPromptTokens, 1), {kReplyTokens, sampling, {}});
  while (generation.finish() == Finish::Running) run_alone(generation, 1);
  const auto total = [](const auto& counts) { return std::reduce(counts.begin(), counts.end()); };
  return {session->tokens(), session->target_state(), total(generation.stats().drafted),
          total(generation.stats().accepted)};
}

// Drafts `text`, wrong at a place that moves from call to call, and sometimes not at all.
DraftFunction scripted(const std::vector<int32_t>& text) {
  return [&text, calls = size_t{0}](const std::vector<int32_t>& tokens) mutable {
    std::vector<int32_t> drafts(text.begin() + std::ssize(tokens), text.end());
    if (const size_t wrong = calls++ % (kDrafts + 1); wrong < drafts.size()) {
      drafts[wrong] = (drafts[wrong] + 1) % kVocabulary;
    }
    return drafts;
  };
}

void check_against_plain(const Models& models, const char* name, DraftSource source,
                         const Sampling& sampling, int least_accepted) {
  const Run plain = generate(models, {}, sampling);
  expect(plain.tokens.size() == kPromptTokens + kReplyTokens, name, ": the reply ended early");
  for (const Commit commit : {Commit::Direct, Commit::Replay}) {
    const std::string label = concat(name, commit == Commit::Direct ? ", direct" : ", replay");
    const Run run =
        generate(models, {{}, source, scripted(plain.tokens), kDrafts, commit}, sampling);
    expect(run.tokens == plain.tokens, label, ": the tokens differ from plain decoding");
    expect(run.state == plain.state, label, ": the cache differs from plain decoding");
    expect(run.accepted >= least_accepted && run.accepted < run.drafted, label, ": ", run.accepted,
           " of ", run.drafted, " drafts were accepted");
    passed(label, ": equal to plain, with ", run.accepted, " of ", run.drafted, " drafts accepted");
  }
}

}  // namespace

void check(const DeviceOptions& device) {
  const Models models(device);
  check_against_plain(models, "greedy script", DraftSource::Function, {}, 200);
  check_against_plain(models, "greedy DFlash", DraftSource::Model, {}, 0);
  // A random drafter is right only when the noise that it shares with the target decides.
  const Sampling hot{.temperature = 6, .top_p = 0.95F, .repetition_penalty = 1.1F, .seed = 7};
  check_against_plain(models, "sampled DFlash", DraftSource::Model, hot, 100);
}

}  // namespace draftline::smoke
