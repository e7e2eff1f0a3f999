// With every head, a request drafts in a batch what it drafts alone.
#include <set>

#include "smoke.h"

namespace draftline::smoke {
namespace {

// How many drafts each request wants. The plans have equal totals and are each run three times, so
// a CUDA graph is replayed, and would be for the wrong plan if its key said too little.
constexpr int kPlans[][4] = {{7, 1, 4, 0}, {4, 4, 0, 4}, {1, 7, 0, 4}, {0, 5, 5, 2}};

void check_head(const DeviceOptions& device, const char* name, Head head,
                const DraftOptions& options = {}) {
  const Models models(device, head, options);
  Runner& runner = models.engine->runner();
  std::vector<Sequence> sequences;
  for (const int length : {5, 61, 130, 20}) {
    Sequence& sequence = sequences.emplace_back(runner.new_sequence(kContext, true));
    sequence.append(random_tokens(length + 1, length));
    runner.prefill({{&sequence, length}});
  }

  std::set<int32_t> seen;
  for (const auto& plan : kPlans) {
    for (uint64_t seed = 0; seed < 3; ++seed) {
      std::vector<Request> requests;
      for (size_t s = 0; s < sequences.size(); ++s) {
        const Sampling sampling{.temperature = (s + seed) % 2 == 0 ? 0.0F : 2.0F, .seed = seed + s};
        requests.push_back({&sequences[s], sampling, {}, plan[s]});
        if (plan[s] == 0) requests.back().drafts = random_tokens(7, 1);
      }
      const std::vector<VerifyResult> together = runner.verify(requests);
      for (size_t s = 0; s < requests.size(); ++s) {
        const VerifyResult alone = runner.verify({&requests[s], 1}).front();
        expect(together[s].drafts == alone.drafts && together[s].tokens == alone.tokens, name,
               ": request ", s, " with ", plan[s], " drafts differs in a batch");
        seen.insert(alone.drafts.begin(), alone.drafts.end());
      }
    }
  }
  expect(seen.size() > 20, name, ": only ", seen.size(), " different tokens were drafted");
  passed(name, ": batched drafts equal single ones");
}

}  // namespace

void check(const DeviceOptions& device) {
  check_head(device, "DFlash", Head::None);
  check_head(device, "DFlash2", Head::Selector);
  check_head(device, "DSpark", Head::Markov);
  check_head(device, "gated DSpark", Head::GatedMarkov);
  check_head(device, "RNN DSpark", Head::RnnMarkov);
  check_head(device, "Domino", Head::Domino);
  check_head(device, "Domino with a pool", Head::Domino, {.pool = 40});
}

}  // namespace draftline::smoke
