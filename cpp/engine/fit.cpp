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

// Throws unless `fixed` bytes and a sequence of `context` tokens fit together.
void check(const Backend& backend, const std::string& subject, size_t fixed, int context,
           const StateBytes& state) {
  const size_t free = backend.free_memory();
  const auto fits = [&](int length) { return fixed + state(length) <= free; };
  if (fits(context)) return;
  int longest = 0;
  for (int beyond = context; longest + 1 < beyond;) {
    const int middle = longest + (beyond - longest) / 2;
    (fits(middle) ? longest : beyond) = middle;
  }
  fail(Fault::Device, subject, " needs ", spell(fixed + state(context)), ", but ",
       backend.description(), " has ", spell(free), " free; ",
       longest > 0 ? concat("a context of ", longest) : "no context", " would fit");
}

}  // namespace

void check_model_fits(const Backend& backend, const std::string& path, const Footprint& models,
                      int vocabulary, int context, const StateBytes& state) {
  const size_t weights = backend.records_passes() ? models.cuda : models.cpu;
  const size_t logits = sizeof(float) * kMaxLogitRows * vocabulary;
  const int length = std::min(context, kShortContext);
  check(backend, concat(path, ": with a context of ", length, " tokens, the model"),
        weights + models.buffers + logits, length, state);
}

void check_context_fits(const Backend& backend, int context, const StateBytes& state) {
  check(backend, concat("a context of ", context, " tokens"), 0, context, state);
}

}  // namespace draftline
