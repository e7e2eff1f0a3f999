// Continuous batching: with or without filler rows, each reply is the solo plain one.
#include <numeric>

#include "engine/scheduler.h"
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
  while (generation.finish() == Finish::Running) generation.advance(1);
  return generation.take_tokens();
}

}  // namespace

void check(const DeviceOptions& device) {
  const Models models(device);
  std::vector<std::vector<int32_t>> expected(kRequests);
  for (int request = 0; request < kRequests; ++request) expected[request] = solo(models, request);

  for (const auto& [source, name] : {std::pair{DraftSource::None, "plain"},
                                     {DraftSource::Ngram, "n-gram"},
                                     {DraftSource::Model, "DFlash"}}) {
    for (const bool padded : {false, true}) {
      const std::string label = concat(name, padded ? ", padded" : "");
      Scheduler scheduler(models.engine,
                          {.concurrency = 11, .cache_tokens = 1024, .padded = padded},
                          {kShortContext, source, {}, source == DraftSource::None ? 0 : 3});
      std::vector<std::shared_ptr<Generation>> generations;
      for (int request = 0; request < kRequests; ++request) {
        generations.push_back(scheduler.submit(prompt_of(request), options_of(request)));
        scheduler.advance(0);
      }
      while (scheduler.running() > 0) scheduler.advance(1);
      int accepted = 0;
      for (int request = 0; request < kRequests; ++request) {
        expect(generations[request]->take_tokens() == expected[request], label, ": reply ", request,
               " differs from solo plain decoding");
        const std::vector<int>& counts = generations[request]->stats().accepted;
        accepted += std::reduce(counts.begin(), counts.end());
      }
      expect(source != DraftSource::Model || accepted > 0, label, ": no draft was accepted");
      passed(label, ": ", kRequests, " replies equal to solo, with ", accepted, " drafts accepted");
    }
  }
}

}  // namespace draftline::smoke
