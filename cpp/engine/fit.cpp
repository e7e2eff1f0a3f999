#include "engine/fit.h"

#include <algorithm>
#include <iomanip>

namespace draftline {
namespace {

constexpr int kShortContext = 512;

std::string spell(size_t bytes) {
  return concat(bytes, " bytes (", std::fixed, std::setprecision(1),
                static_cast<double>(bytes) / 1e9, " GB)");
}

size_t state_bytes(const Target& target, const DraftModel* drafter, int length) {
  const ModelShape& shape = target.shape();
  if (!drafter) return shape.target_bytes(length, 0);
  return shape.target_bytes(length, drafter->max_drafts()) +
         drafter->shape().draft_bytes(length, drafter->block_size(), shape.forgets());
}

// Throws unless `fixed` bytes and a sequence of `context` tokens fit together.
void check(const Backend& backend, const std::string& subject, size_t fixed, int context,
           const Target& target, const DraftModel* drafter, const ModelShape* follower = nullptr) {
  const size_t free = backend.free_memory();
  const auto needed = [&](int length) {
    return fixed + state_bytes(target, drafter, length) +
           (follower ? follower->target_bytes(length, 0) : 0);
  };
  const auto fits = [&](int length) { return needed(length) <= free; };
  if (fits(context)) return;
  int longest = 0;
  for (int beyond = context; longest + 1 < beyond;) {
    const int middle = longest + (beyond - longest) / 2;
    (fits(middle) ? longest : beyond) = middle;
  }
  fail(Fault::Device, subject, " needs ", spell(needed(context)), ", but ", backend.description(),
       " has ", spell(free), " free; ",
       longest > 0 ? concat("a context of ", longest) : "no context", " would fit");
}

}  // namespace

void check_models_fit(const Backend& backend, const std::string& path, const Footprint& footprint,
                      const Target& target, const DraftModel* drafter) {
  const size_t logits = sizeof(float) * kMaxLogitRows * target.shape().vocabulary;
  const int context = std::min(target.shape().context, kShortContext);
  check(backend,
        concat(path, ": with ", drafter ? "its drafter and " : "", "a context of ", context,
               " tokens, the model"),
        footprint.total() + logits, context, target, drafter);
}

void check_context_fits(const Backend& backend, int context, const Target& target,
                        const DraftModel* drafter, const ModelShape* follower) {
  check(backend, concat("a context of ", context, " tokens"), 0, context, target, drafter,
        follower);
}

}  // namespace draftline
