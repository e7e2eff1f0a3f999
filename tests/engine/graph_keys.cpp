// Every argument of every op in a pass must follow from the pass's graph key.
#include <random>

#include "graph_backend.h"

namespace draftline::smoke {
namespace {

// Requests of random sizes and settings, alone and in padded and unpadded batches.
void serve(const std::shared_ptr<Engine>& engine, const SessionOptions& drafting) {
  std::mt19937 random(drafting.draft_tokens.value_or(0));
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto options = [&] {
    return GenerationOptions{
        .max_tokens = below(12),
        .sampling = {.temperature = 6, .seed = random(), .frequency_penalty = below(2) ? 0 : 0.5F},
        .alternatives = below(4) == 0 ? std::optional(below(3)) : std::nullopt};
  };
  const auto session = std::make_shared<Session>(engine, drafting);
  for (int request = 0; request < 4; ++request) {
    Generation generation(session, random_tokens(2 + below(4), below(9)), options());
    while (generation.finish() == Finish::Running) run_alone(generation, 1);
    session->forward(random_tokens(1 + below(4), 0), false);
  }
  for (const bool padded : {true, false}) {
    Scheduler scheduler(engine, {.concurrency = 7, .padded = padded}, drafting);
    for (int request = 0; request < 12; ++request) {
      scheduler.submit(random_tokens(1 + below(below(4) == 0 ? 90 : 5), below(9)), options());
      if (below(2) == 0) scheduler.advance(0);
    }
    do scheduler.advance(1);
    while (scheduler.running() > 0);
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

void check_keys(const char* name, const GgufFile& target, DrafterSource drafter) {
  const auto backend = std::make_shared<GraphBackend>();
  const auto engine = load_engine(backend, target, std::move(drafter));
  serve(engine, {});
  serve(engine, {.source = DraftSource::Model});
  serve(engine, {.source = DraftSource::Model, .draft_tokens = 3});
  if (engine->drafter()->in_graph()) verify_splits(engine->runner());
  expect(backend->replays > 50, name, ": only ", backend->replays, " graphs were replayed");
  passed(name, ": ", backend->replays, " replays of ", backend->graphs(), " graphs");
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
  for (const auto& [head, name] : {std::pair{Head::None, "DFlash"},
                                   {Head::Selector, "DFlash2"},
                                   {Head::RnnMarkov, "DSpark"}}) {
    check_keys(name, *target, {drafter_file(random_drafter(head), qwen).get()});
  }
  check_keys("Domino", *target,
             {drafter_file(random_drafter(Head::Domino), qwen).get(), {.pool = 40}});
  check_keys("Gemma 4", *target_file(gemma),
             {drafter_file(random_drafter(Head::None, Family::Gemma4), gemma).get()});
  check_keys("a draft model", *target, {.file = target.get(), .token_map = swapped_tokens()});
}

}  // namespace draftline::smoke
