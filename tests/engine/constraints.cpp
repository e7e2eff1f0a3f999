// Constrained and biased replies obey their rules, and equal plain decoding's with every proposer.
#include <cmath>
#include <numeric>

#include "replies.h"

namespace draftline::smoke {
namespace {

constexpr int kRequests = 5;
constexpr int kReplyTokens = 50;

Tokens prompt_of(int request) { return random_tokens(3 + 9 * request, request); }

// Request 0 is greedy, 3 is unconstrained, and the odd ones are biased.
GenerationOptions options_of(int request, std::shared_ptr<ToyGrammar> grammar = nullptr) {
  GenerationOptions options{.max_tokens = kReplyTokens,
                            .sampling = {.temperature = request == 0 ? 0.0F : 6.0F,
                                         .top_k = request == 2 ? 60 : 0,
                                         .seed = static_cast<uint64_t>(request),
                                         .frequency_penalty = request == 4 ? 0.5F : 0},
                            .alternatives = 2,
                            .trace = true,
                            .logprobs_mode = static_cast<LogprobsMode>(request % 3)};
  if (request != 3)
    options.constraint = grammar ? std::move(grammar) : std::make_shared<ToyGrammar>();
  if (request % 2 == 1) options.logit_bias = {{5, 12.0F}, {kVocabulary - 1, -3.0F}};
  return options;
}

struct Reply {
  explicit Reply(Generation& generation)
      : tokens(generation.take_tokens()),
        scores(generation.take_logprobs()),
        finish(generation.finish()) {}
  bool operator==(const Reply& other) const {
    return tokens == other.tokens && same_bits(scores, other.scores) && finish == other.finish;
  }

  Tokens tokens;
  Scores scores;
  Finish finish;
};

std::vector<Reply> plain_replies(const std::shared_ptr<Engine>& engine) {
  std::vector<Reply> replies;
  for (int request = 0; request < kRequests; ++request) {
    const auto plain = generate(engine, {}, prompt_of(request), options_of(request));
    expect(plain->stats().passes == kReplyTokens, "plain decoding drafted");
    const std::span tokens(replies.emplace_back(*plain).tokens);
    for (size_t i = 0; request != 3 && i < tokens.size(); ++i) {
      expect(ToyGrammar::allows(tokens.first(i), tokens[i]), "token ", i, " breaks the grammar");
    }
  }
  return replies;
}

// Returns how many steps began with forced tokens.
int forced_steps(const Generation& generation) {
  int steps = 0;
  for (const TracedStep& step : generation.trace()) {
    if (step.source != DraftSource::Forced) continue;
    expect(step.accepted > 0, "a forced token was rejected");
    ++steps;
  }
  return steps;
}

void check_proposer(const char* name, const std::shared_ptr<Engine>& engine,
                    const SessionOptions& drafting, const std::vector<Reply>& plain) {
  int forced = 0;
  for (int request = 0; request < kRequests; ++request) {
    const auto drafted = generate(engine, drafting, prompt_of(request), options_of(request));
    expect(Reply(*drafted) == plain[request], name, ": reply ", request, " differs from plain");
    forced += forced_steps(*drafted);
  }
  expect(forced > 0 || !drafting.draft_tokens, name, ": forced tokens were never drafted");
  if (drafting.source == DraftSource::Function || drafting.commit == Commit::Replay)
    return passed(name);

  for (const bool padded : {false, true}) {
    Scheduler scheduler(engine, {.concurrency = kRequests, .padded = padded}, drafting);
    std::vector<std::shared_ptr<Generation>> batch;
    batch.reserve(kRequests);
    for (int request = 0; request < kRequests; ++request) {
      batch.push_back(scheduler.submit(prompt_of(request), options_of(request)));
    }
    drain(scheduler);
    forced = 0;
    for (int request = 0; request < kRequests; ++request) {
      expect(Reply(*batch[request]) == plain[request], name, ": batched reply ", request,
             " differs");
      forced += forced_steps(*batch[request]);
    }
    expect(forced > 0 || !drafting.draft_tokens, name, ": a batch never drafted forced tokens");
  }
  passed(name, ", alone and in batches");
}

// The constraint runs with the engine unlocked, so another request's steps can come between a
// forward pass and its sampling. Here they always do, two deep.
void check_interleaving(const std::shared_ptr<Engine>& engine, const std::vector<Reply>& plain) {
  const SessionOptions drafting{.source = DraftSource::Model, .draft_tokens = 5};
  const auto undisturbed = generate(engine, drafting, prompt_of(4), options_of(4));
  const auto outer = std::make_shared<ToyGrammar>(), middle = std::make_shared<ToyGrammar>();
  Generation second(std::make_shared<Session>(engine, drafting), prompt_of(1),
                    options_of(1, middle));
  Generation third(std::make_shared<Session>(engine, drafting), prompt_of(3), options_of(3));
  outer->on_call = [&] { run_alone(second, 0); };
  middle->on_call = [&] { run_alone(third, 0); };
  const auto first = generate(engine, drafting, prompt_of(4), options_of(4, outer));
  for (Generation* other : {&second, &third}) {
    while (other->finish() == Finish::Running) run_alone(*other, 1);
  }
  expect(Reply(*first) == plain[4] && Reply(second) == plain[1] && Reply(third) == plain[3],
         "interleaved steps changed a reply");
  expect(first->session().draft_state() == undisturbed->session().draft_state(),
         "interleaved steps changed the drafter's cache");
  passed("steps between a forward pass and its sampling change nothing");
}

void check_failures(const std::shared_ptr<Engine>& engine, const std::vector<Reply>& plain) {
  constexpr size_t kDeadEnd = 17;
  const auto ends_early = [&](Generation& generation, size_t length) {
    const Tokens tokens = generation.take_tokens();
    return generation.finish() == Finish::NoTokenAllowed &&
           std::ranges::equal(tokens, std::span(plain[2].tokens).first(length));
  };
  const auto stuck = [&] {
    const auto grammar = std::make_shared<ToyGrammar>();
    grammar->dead_end = kDeadEnd;
    return options_of(2, grammar);
  };
  const SessionOptions drafting{.source = DraftSource::Model, .draft_tokens = 5};
  for (const SessionOptions& options : {SessionOptions{}, drafting}) {
    expect(ends_early(*generate(engine, options, prompt_of(2), stuck()), kDeadEnd),
           "an empty mask does not end the reply where it should");
  }

  const auto throwing = std::make_shared<ToyGrammar>();
  int calls = 0;
  throwing->on_call = [&] {
    if (++calls == 2) fail(Fault::Format, "the grammar failed");  // in the first fill_masks()
  };
  Scheduler scheduler(engine, {3}, drafting);
  const auto failing = scheduler.submit(prompt_of(2), stuck()),
             thrown = scheduler.submit(prompt_of(2), options_of(2, throwing)),
             beside = scheduler.submit(prompt_of(1), options_of(1));
  expect_fault(Fault::Format, "a constraint's exception", [&] { drain(scheduler); });
  drain(scheduler);
  expect(ends_early(*failing, kDeadEnd) && ends_early(*thrown, 0) && calls == 2,
         "a failed constraint does not end its request");
  expect(Reply(*beside) == plain[1], "a failed constraint reaches another request");
}

void check_bias(const std::shared_ptr<Engine>& engine) {
  const SessionOptions drafting{.source = DraftSource::Model, .draft_tokens = 4};
  GenerationOptions options{
      .max_tokens = 21, .sampling = {.temperature = 1}, .logit_bias = {{7, 1000.0F}}};
  const auto pushed = generate(engine, drafting, prompt_of(1), options);
  expect(pushed->take_tokens() == Tokens(21, 7), "a large bias does not decide the tokens");
  expect(pushed->stats().passes == 5, "the drafter does not see the bias");

  for (int32_t token = 0; token < kVocabulary; ++token) options.logit_bias[token] = -HUGE_VALF;
  expect(generate(engine, drafting, prompt_of(1), options)->finish() == Finish::NoTokenAllowed,
         "banning every token does not end the reply");
  options.logit_bias.erase(9);
  expect(generate(engine, drafting, prompt_of(1), options)->take_tokens() == Tokens(21, 9),
         "a banned token was sampled");
  for (const auto& bad : {std::pair{-1, 1.0F}, {kVocabulary, 1.0F}, {1, NAN}, {1, HUGE_VALF}}) {
    options.logit_bias = {bad};
    expect_fault(Fault::Argument, "a bad bias",
                 [&] { generate(engine, {}, prompt_of(1), options); });
  }
}

}  // namespace

void check(const DeviceOptions& device) {
  const Models models(device);
  const auto& engine = models.engine;
  const std::vector<Reply> plain = plain_replies(engine);
  check_proposer("a block drafter", engine, {{}, DraftSource::Model, {}, 5}, plain);
  check_proposer("an adaptive length", engine, {{}, DraftSource::Model}, plain);
  check_proposer("replay", engine, {{}, DraftSource::Model, {}, 5, Commit::Replay}, plain);
  check_proposer("lookup", engine, {{}, DraftSource::Ngram, {}, 6}, plain);
  const DraftFunction repeat = [](const Tokens& text) { return Tokens(3, text.back()); };
  check_proposer("a function", engine, {{}, DraftSource::Function, repeat, 3}, plain);
  const auto file = target_file(models.target);
  check_proposer("a draft model",
                 load_engine(device, *file, {.file = file.get(), .token_map = swapped_tokens()}),
                 {{}, DraftSource::Model, {}, 3}, plain);
  check_interleaving(engine, plain);
  const auto with_mtp = mtp_file(Family::Qwen3);
  const auto mtp_engine = load_engine(device, *with_mtp, {with_mtp.get()});
  const std::vector<Reply> mtp_plain = plain_replies(mtp_engine);
  check_proposer("an MTP head", mtp_engine, {{}, DraftSource::Model, {}, 3}, mtp_plain);
  check_interleaving(mtp_engine, mtp_plain);
  check_failures(engine, plain);
  check_bias(engine);
}

}  // namespace draftline::smoke
