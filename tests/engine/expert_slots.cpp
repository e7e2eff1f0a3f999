// The GPU's choice of slots for offloaded experts, run by threads of the CPU.
#include <barrier>
#include <numeric>
#include <random>
#include <thread>

#include "cuda/offload/slot_table.h"
#include "smoke.h"

namespace draftline::smoke {
namespace {

using cuda::Rank;

struct Block {
  int thread() const { return own; }
  int threads() const { return static_cast<int>(votes.size()); }
  Rank rank(bool condition) const {
    votes[own] = condition;
    barrier.arrive_and_wait();
    const Rank rank{std::reduce(votes.begin(), votes.begin() + own),
                    std::reduce(votes.begin(), votes.end())};
    barrier.arrive_and_wait();
    return rank;
  }

  int own;
  std::vector<int>& votes;
  std::barrier<>& barrier;
};

// A table, and the expert whose weights each slot would hold after the copies that it asks for.
class Cache {
 public:
  Cache(int layers, int experts, int slots, int threads = 1)
      : slot_of_(static_cast<size_t>(layers) * experts),
        owner_(slots),
        referenced_(slots),
        missing_(experts),
        weights_(slots, -1),
        threads_(threads),
        table_{layers,
               experts,
               slots,
               &state_,
               slot_of_.data(),
               owner_.data(),
               referenced_.data(),
               missing_.data()} {}

  // Returns the misses. An empty `counts` wants every expert.
  int request(int layer, const std::vector<uint32_t>& counts, int running_layer = -1) {
    const cuda::SlotRequest request{layer, counts.empty() ? nullptr : counts.data(), running_layer};
    std::vector<int> votes(threads_);
    std::barrier barrier(threads_);
    const auto run = [&](int thread) {
      Block block{thread, votes, barrier};
      cuda::assign_slots(table_, request, block);
    };
    {
      std::vector<std::jthread> others;
      for (int thread = 1; thread < threads_; ++thread) others.emplace_back(run, thread);
      run(0);
    }
    for (const int expert : std::span(missing_).first(state_.missing)) {
      int& held = weights_.at(table_.slot(layer, expert));
      expect(held < 0 || held / table_.experts != running_layer,
             "a running expert was overwritten");
      held = layer * table_.experts + expert;
    }
    for (int expert = 0; expert < table_.experts; ++expert) {
      expect(!request.wants(expert) ||
                 weights_.at(table_.slot(layer, expert)) == layer * table_.experts + expert,
             "layer ", layer, " would read another's weights for expert ", expert);
    }
    return state_.missing;
  }

  const std::vector<int>& weights() const { return weights_; }
  const cuda::SlotState& state() const { return state_; }

 private:
  cuda::SlotState state_{};
  std::vector<int32_t> slot_of_, owner_, referenced_, missing_;
  std::vector<int> weights_;
  int threads_;
  cuda::SlotTable table_;
};

std::vector<uint32_t> counts_of(int experts, std::initializer_list<int> wanted) {
  std::vector<uint32_t> counts(experts);
  for (const int expert : wanted) ++counts[expert];
  return counts;
}

// Decoding, batches and prefetches in any order, down to the fewest slots that are allowed.
void check_random_requests() {
  constexpr int kLayers = 5, kExperts = 12;
  for (const int slots : {kExperts, kExperts + 1, 2 * kExperts, 41, kLayers * kExperts}) {
    std::mt19937 random(slots);
    Cache alone(kLayers, kExperts, slots), five(kLayers, kExperts, slots, 5),
        many(kLayers, kExperts, slots, 16);
    int64_t misses = 0;
    for (int step = 0; step < 150; ++step) {
      const int layer = step % kLayers;
      const bool prefetch = slots >= 2 * kExperts && random() % 4 == 0;
      std::vector<uint32_t> counts(prefetch ? 0 : kExperts);
      for (auto picks = 1U << random() % 6; !prefetch && picks > 0; --picks)
        ++counts[random() % kExperts];
      const int running = prefetch ? (layer + kLayers - 1) % kLayers : -1;
      misses += alone.request(layer, counts, running);
      for (Cache* cache : {&five, &many}) {
        cache->request(layer, counts, running);
        expect(cache->weights() == alone.weights(), "the slots depend on the number of threads");
      }
    }
    expect(many.state().misses == misses && many.state().reads > misses, "the totals are wrong");
    expect(slots < kLayers * kExperts || misses <= slots, "a cache with room for all evicted one");
  }
  passed("every request finds its own experts");
}

void check_eviction() {
  constexpr int kLayers = 10, kExperts = 16, kSlots = 80;
  Cache cache(kLayers, kExperts, kSlots);
  const auto pass = [&](const std::vector<uint32_t>& counts, bool prefetch = false) {
    int misses = 0;
    for (int layer = 0; layer < kLayers; ++layer)
      misses += cache.request(layer, counts, prefetch ? layer - 1 : -1);
    return misses;
  };
  pass(counts_of(kExperts, {0}));
  for (int token = 0; token < 100; ++token) {
    const int misses = pass(counts_of(kExperts, {0, 1 + token % 15}));
    expect(misses <= kLayers, "token ", token, " missed an expert that every token uses");
  }
  passed("experts in constant use stay");

  // Under LRU, each of these passes would miss all 160.
  for (const bool prefetch : {false, true}) {
    pass({}, prefetch);
    const int misses = pass({}, prefetch), spare = (prefetch ? 2 : 1) * kExperts;
    expect(misses <= kLayers * kExperts - kSlots + spare, "a prefill missed ", misses, " experts");
  }
  passed("a prefill keeps all but the slots of a layer or two");

  Cache cold(kLayers, kExperts, kSlots);
  for (int layer = 0; layer < kLayers; ++layer) cold.request(layer, {});
  expect(std::ranges::count(cold.weights(), -1) == 0, "a first prefill left slots empty");
  passed("a first prefill fills the cache");
}

}  // namespace

void check(const DeviceOptions&) {
  check_random_requests();
  check_eviction();
}

}  // namespace draftline::smoke
