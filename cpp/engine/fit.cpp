#include "engine/fit.h"

#include <iomanip>

#include "core/error.h"

namespace draftline {

std::string format_bytes(size_t bytes) {
  return concat(bytes, " bytes (", std::fixed, std::setprecision(1),
                static_cast<double>(bytes) / 1e9, " GB)");
}

int longest_context(size_t bytes, int most, const BytesForLength& needed) {
  if (needed(most) <= bytes) return most;
  int longest = 0;
  for (int beyond = most; longest + 1 < beyond;) {
    const int middle = longest + (beyond - longest) / 2;
    (needed(middle) <= bytes ? longest : beyond) = middle;
  }
  return longest;
}

void check_fits(const Device& device, const std::string& subject, int context,
                const BytesForLength& needed, const std::string& advice) {
  const size_t free = device.free_memory();
  const int longest = longest_context(free, context, needed);
  if (longest == context) return;
  fail(Fault::Device, subject, " needs ", format_bytes(needed(context)), ", but ",
       device.description(), " has ", format_bytes(free), " free; ",
       longest > 0 ? concat("a context of ", longest) : "no context", " would fit", advice);
}

}  // namespace draftline
