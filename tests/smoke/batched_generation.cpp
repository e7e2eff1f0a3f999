// Continuous batching: with or without padding, each reply is the solo plain one.
#include <numeric>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kRequests = 24;
constexpr int kShortContext = 96;  // which some replies reach

std::vector<int32_t> prompt_of(int request) {
  return random_tokens(1 + request * 13 % 80, request);
}

// A random drafter is right only when the noise that it shares with the target decides.
GenerationOptions options_of(int request) {
  return {.max_tokens = 5 + request * 7 % 40,
          .sampling = {.temperature = request % 3 == 0 ? 0.0F : 6.0F,
                       .seed = static_cast<uint64_t>(request),
                       .frequency_penalty = request % 2 == 0 ? 0.0F : 0.5F}};
}

std::vector<int32_t> solo(const Models& models, int request) {
  const auto session = std::make_shared<Session>(models.engine, SessionOptions{kShortContext});
  Generation generation(session, prompt_of(request), options_of(request));
  while (generation.finish() == Finish::Running) run_alone(generation, 1);
  return generation.take_tokens();
}

void check_batches(const Models& models, const char* name, DraftSource source,
                   std::optional<int> drafts) {
  std::vector<std::vector<int32_t>> expected(kRequests);
  for (int request = 0; request < kRequests; ++request) expected[request] = solo(models, request);
  for (const bool padded : {false, true}) {
    const std::string label = concat(name, drafts ? "" : ", adaptive", padded ? ", padded" : "");
    Scheduler scheduler(models.engine, {.concurrency = 11, .cache_tokens = 1024, .padded = padded},
                        {kShortContext, source, {}, drafts});
    std::vector<std::shared_ptr<Generation>> generations;
    for (int request = 0; request < kRequests; ++request) {
      generations.push_back(scheduler.submit(prompt_of(request), options_of(request)));
      scheduler.advance(0);
    }
    while (scheduler.running() > 0) scheduler.advance(1);
    int drafted = 0, accepted = 0;
    for (int request = 0; request < kRequests; ++request) {
      expect(generations[request]->take_tokens() == expected[request], label, ": reply ", request,
             " differs from solo plain decoding");
      const std::vector<int>& counts = generations[request]->stats().accepted;
      drafted += static_cast<int>(generations[request]->stats().drafted.size());
      accepted += std::reduce(counts.begin(), counts.end());
    }
    expect(source != DraftSource::Model || (drafts ? accepted : drafted) > 0, label,
           ": the drafter had no part in it");
    passed(label, ": ", kRequests, " replies equal to solo, with ", accepted, " drafts accepted");
  }
}

}  // namespace

void check(const DeviceOptions& device) {
  const Models models(device);
  check_batches(models, "plain", DraftSource::None, 0);
  check_batches(models, "DFlash", DraftSource::Model, 3);
  for (const std::optional<int> drafts : {std::optional(3), {}}) {
    check_batches(models, "n-gram", DraftSource::Ngram, drafts);
  }
  // Adaptive lengths differ within a step, which each head has to allow for.
  for (const auto& [head, name] : {std::pair{Head::None, "DFlash"},
                                   {Head::Selector, "DFlash2"},
                                   {Head::RnnMarkov, "DSpark"},
                                   {Head::Domino, "Domino"}}) {
    check_batches(Models(device, head), name, DraftSource::Model, {});
  }

  Models drafting(device);
  const auto file = target_file(drafting.target);
  drafting.engine = load_engine(device, *file, {.file = file.get(), .token_map = swapped_tokens()});
  for (const std::optional<int> drafts : {std::optional(3), {}}) {
    check_batches(drafting, "a model", DraftSource::Model, drafts);
  }
}

}  // namespace draftline::smoke
