#include "models/layers/layer.h"

namespace draftline {

int BlockLoader::integer(const std::string& key, int low, int high,
                         std::optional<int> fallback) const {
  const std::string full = prefix + key;
  const auto* list = std::get_if<std::vector<int64_t>>(keys().find(full));
  if (!list) return keys().integer(full, low, high, fallback);
  if (std::ssize(*list) <= index) {
    keys().refuse(Fault::Format, full, " has no entry for layer ", index);
  }
  const int64_t value = (*list)[index];
  if (value < low || value > high) {
    keys().refuse(Fault::Format, full, " is ", value, " for layer ", index, ", outside ", low,
                  " to ", high);
  }
  return static_cast<int>(value);
}

}  // namespace draftline
