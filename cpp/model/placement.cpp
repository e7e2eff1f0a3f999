#include "model/placement.h"

#include <algorithm>
#include <span>

namespace draftline {
namespace {

using Layers = std::span<const Offloadable::ExpertLayer>;

// Only as many layers are offloaded as leave this share of their experts without a slot. More
// would take host memory and time to load, and hardly raise the hit rate.
constexpr size_t kUncachedShare = 4;  // a quarter

size_t saved_by(const Offloaded& bytes) { return bytes.in_host_memory() - bytes.cached_experts; }

// Gives every kind of layer slots for the same share of its experts: the largest share that saves
// `wanted` bytes. A pass may need all of one layer's experts at once, so no cache has fewer slots.
Placement cache_experts(Placement placement, Layers layers, size_t wanted) {
  constexpr int kSteps = 1024;
  std::map<std::string, const Offloadable::ExpertLayer*> examples;
  for (const auto& layer : layers) {
    placement.in_host.insert(layer.names.begin(), layer.names.end());
    placement.bytes.experts += layer.experts * layer.expert_bytes;
    ++placement.caches[layer.kind].layers;
    examples[layer.kind] = &layer;
  }
  for (int share = kSteps; share >= 0; --share) {
    placement.bytes.cached_experts = 0;
    for (auto& [kind, cache] : placement.caches) {
      const int experts = examples[kind]->experts;
      cache.slots = std::max(experts, cache.layers * experts * share / kSteps);
      placement.bytes.cached_experts += cache.slots * examples[kind]->expert_bytes;
    }
    if (saved_by(placement.bytes) >= wanted) break;
  }
  return placement;
}

Placement offload_experts(const Placement& before, std::vector<Offloadable::ExpertLayer> layers,
                          size_t wanted, size_t host_bytes) {
  // The commonest kind goes first, which makes for few caches. A kind of one layer saves nothing.
  std::map<std::string, int> counts;
  for (const auto& layer : layers) ++counts[layer.kind];
  std::erase_if(layers, [&](const auto& layer) { return counts[layer.kind] == 1; });
  std::ranges::stable_sort(
      layers, {}, [&](const auto& layer) { return std::pair(-counts[layer.kind], layer.kind); });

  const size_t missing = wanted - saved_by(before.bytes);
  Placement best = before;
  for (size_t count = 1; count <= layers.size(); ++count) {
    Placement next = cache_experts(before, Layers(layers).first(count), wanted);
    const bool enough = saved_by(best.bytes) >= wanted;
    const bool roomy = best.bytes.experts >= kUncachedShare * missing;
    if (enough && (roomy || next.bytes.in_host_memory() > host_bytes)) break;
    best = std::move(next);
  }
  return best;
}

// The streamed matrices are spread evenly, so that the resident ones run while they are copied.
void offload_matrices(Placement& placement, std::span<const Offloadable::Matrix> matrices,
                      size_t wanted) {
  size_t total = 0, largest = 0;
  for (const auto& matrix : matrices)
    total += matrix.bytes, largest = std::max(largest, matrix.bytes);
  // There are two buffers, and one launch may multiply by two such matrices.
  const size_t buffers = 4 * largest;
  if (total <= buffers) return;
  const double share = static_cast<double>(wanted + buffers - saved_by(placement.bytes)) /
                       static_cast<double>(total);
  size_t seen = 0;
  for (const auto& [name, bytes] : matrices) {
    seen += bytes;
    if (static_cast<double>(placement.bytes.matrices) > share * static_cast<double>(seen)) continue;
    placement.in_host.insert(name);
    placement.bytes.matrices += bytes;
  }
  placement.bytes.stream_buffers = buffers;
}

}  // namespace

Placement offload(const Offloadable& weights, size_t excess, size_t host_bytes) {
  Placement placement;
  const auto enough = [&] { return saved_by(placement.bytes) >= excess; };
  for (const auto& [name, bytes] : weights.tables) {
    if (enough()) break;
    placement.in_host.insert(name);
    placement.bytes.tables += bytes;
  }
  if (!enough()) placement = offload_experts(placement, weights.expert_layers, excess, host_bytes);
  if (!enough()) offload_matrices(placement, weights.matrices, excess);
  return placement;
}

}  // namespace draftline
