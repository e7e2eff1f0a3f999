// Every argument of every op in a pass must follow from the pass's graph key.
#include <random>

#include "graph_backend.h"
#include "replies.h"

namespace draftline::smoke {
namespace {

// Requests of random sizes and settings, alone and in padded and unpadded batches.
void serve(const std::shared_ptr<Engine>& engine, const SessionOptions& drafting) {
  std::mt19937 random(drafting.draft_tokens.value_or(0));
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto options = [&] {
    GenerationOptions options{
        .max_tokens = below(14),
        .sampling = {.temperature = 6, .seed = random(), .frequency_penalty = below(2) ? 0 : 0.5F},
        .logprobs_mode = static_cast<LogprobsMode>(below(3))};
    if (below(4) == 0) options.alternatives = below(3);
    if (below(4) == 0) options.prompt_alternatives = below(3);
    if (below(4) == 0) options.constraint = std::make_shared<ToyGrammar>();
    if (below(4) == 0) options.prediction = random_tokens(1 + below(9), 0);
    for (int biases = below(3); biases > 0; --biases) options.logit_bias[below(kVocabulary)] = 1;
    return options;
  };
  const auto session = std::make_shared<Session>(engine, drafting);
  for (int request = 0; request < 4; ++request) {
    generate(session, random_tokens(2 + below(4), below(9)), options());
    session->forward(random_tokens(1 + below(4), 0), false);
  }
  for (const bool padded : {true, false}) {
    Scheduler scheduler(engine, {.concurrency = 7, .padded = padded}, drafting);
    for (int request = 0; request < 12; ++request) {
      scheduler.submit(random_tokens(1 + below(below(4) == 0 ? 90 : 5), below(9)), options());
      if (below(2) == 0) scheduler.advance(0);
    }
    drain(scheduler);
  }
}

// Equal numbers of rows and drafts, split differently between requests and kinds of draft.
void verify_splits(Runner& runner) {
  std::vector<Sequence> sequences;
  for (int i = 0; i < 3; ++i) {
    sequences.emplace_back(runner.new_sequence(kContext, true)).append(random_tokens(1, i));
  }
  // A negative count is of drafts from the host.
  constexpr int kSplits[][3] = {{2, 2, 2},  {4, 1, 1},  {3, 3, 0},  {-4, 1, 1},
                                {-2, 2, 2}, {-2, 3, 1}, {-4, 2, 0}, {-4, -1, -1}};
  for (const int longest : {0, 4}) {
    for (const auto& split : kSplits) {
      std::vector<Request> requests(3);
      for (int i = 0; i < 3; ++i) {
        requests[i] = {
            &sequences[i], {}, random_tokens(std::max(-split[i], 0), 0), std::max(split[i], 0)};
      }
      runner.verify(requests, longest);
    }
  }
}

// Steps of one shape with every combination of the features that split a step or add ops to it, and
// prompts of one length with and without scores.
void verify_features(Runner& runner) {
  enum Feature {
    Masked = 1,
    Overridden = 2,
    Scored = 4,
    Raw = 8,
    Drafted = 16,
    Moved = 32,
    All = 64
  };
  const std::vector<uint32_t> masks(3 * mask_words(kVocabulary), ~0U);
  std::array sequences{runner.new_sequence(kContext, true), runner.new_sequence(kContext, true)};
  for (Sequence& sequence : sequences) sequence.append(Tokens{1});
  for (int features = 0; features < All; ++features) {
    const auto has = [&](Feature feature) { return (features & feature) != 0; };
    std::vector<Request> requests;
    requests.reserve(sequences.size());
    for (Sequence& sequence : sequences) {
      requests.push_back({&sequence,
                          {.frequency_penalty = 1},
                          Tokens(has(Drafted) ? 0 : 2),
                          has(Drafted) ? 2 : 0});
    }
    Request& request = requests[has(Moved) ? 1 : 0];
    if (has(Masked)) request.masks = masks;
    if (has(Overridden)) request.drafts = {5, 6};
    if (has(Scored)) request.logprob_count = 2;
    if (has(Raw)) request.logprobs_mode = LogprobsMode::Raw;
    runner.verify(requests, 0, [](auto) {});
  }
  Sequence& sequence = sequences.front();
  for (const int logprob_count : {-2, -1, 1, 3}) {
    sequence.rewind(0);
    sequence.append(Tokens(5));
    if (logprob_count == -2) runner.prefill({{&sequence, 4}});
    if (logprob_count == -1) runner.evaluate({&sequence, 4}, false);
    if (logprob_count > 0) runner.score({{&sequence, 4}}, {logprob_count}, false);
  }
}

void check_keys(const char* name, const GgufFile& target, DrafterSource drafter) {
  const auto backend = std::make_shared<GraphBackend>();
  const auto engine = load_engine(backend, target, std::move(drafter));
  serve(engine, {});
  serve(engine, {.source = DraftSource::Model});
  serve(engine, {.source = DraftSource::Model, .draft_tokens = 3});
  if (engine->drafter()->in_graph()) {
    verify_splits(engine->runner());
    verify_features(engine->runner());
  }
  expect(backend->replays > 50, name, ": only ", backend->replays, " graphs were replayed");
  passed(name, ": ", backend->replays, " replays of ", backend->graphs(), " graphs");
}

// A step costs one graph launch and one more to observe, unless it is constrained.
void check_launches(const GgufFile& target, const GgufFile& drafter) {
  const auto backend = std::make_shared<GraphBackend>();
  const auto engine = load_engine(backend, target, {&drafter});
  const auto launches = [&](GenerationOptions options) {
    const SessionOptions drafting{.source = DraftSource::Model, .draft_tokens = 3};
    Generation generation(std::make_shared<Session>(engine, drafting), Tokens{1},
                          std::move(options));
    const size_t before = backend->replays + backend->graphs();
    run_alone(generation, 0);
    return backend->replays + backend->graphs() - before;
  };
  expect(launches({.alternatives = 1, .logit_bias = {{1, 1.0F}}}) == 2, "a step was split");
  expect(launches({.constraint = std::make_shared<ToyGrammar>()}) == 4,
         "a constrained step is not four graphs");
}

void check_the_checker() {
  GraphBackend backend;
  Device& device = backend;
  int64_t clocks[2];
  device.run({1}, [&] { device.read_clock(&clocks[0]); });
  try {
    device.run({1}, [&] { device.read_clock(&clocks[1]); });
  } catch (const std::runtime_error& error) {
    return passed("a stale argument is noticed: ", error.what());
  }
  expect(false, "a stale argument went unnoticed");
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  check_the_checker();
  const Weights qwen = random_target(), gemma = random_target(Family::Gemma4);
  const auto target = target_file(qwen);
  check_launches(*target, *drafter_file(random_drafter(), qwen));
  for (const auto& [head, name] : {std::pair{Head::None, "DFlash"},
                                   {Head::Selector, "DFlash2"},
                                   {Head::RnnMarkov, "DSpark"}}) {
    check_keys(name, *target, {drafter_file(random_drafter(head), qwen).get()});
  }
  check_keys("Domino", *target,
             {drafter_file(random_drafter(Head::Domino), qwen).get(), {.pool = 40}});
  check_keys("Gemma 4", *target_file(gemma),
             {drafter_file(random_drafter(Head::None, Family::Gemma4), gemma).get()});
  const auto with_mtp = mtp_file(Family::Qwen3);
  check_keys("MTP", *with_mtp, {with_mtp.get()});
  check_keys("MTP with a shortlist", *with_mtp, {with_mtp.get(), {.shortlist = true}});
  check_keys("Gemma 4's MTP", *target_file(gemma), {mtp_file(Family::Gemma4).get()});
  check_keys("a draft model", *target, {.file = target.get(), .token_map = swapped_tokens()});
}

}  // namespace draftline::smoke
