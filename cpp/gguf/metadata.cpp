#include "gguf/metadata.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace draftline {

Metadata::Metadata(std::string path, Entries entries)
    : path_(std::move(path)), entries_(std::move(entries)) {}

const Value* Metadata::find(std::string_view key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return nullptr;
  if (read_) read_->insert(found->first);
  return &found->second;
}

const Value& Metadata::at(std::string_view key) const {
  const Value* value = find(key);
  if (!value) refuse(Fault::Format, "the key ", key, " is missing");
  return *value;
}

template <typename T>
const T& Metadata::as(std::string_view key, const char* wanted) const {
  const T* value = std::get_if<T>(&at(key));
  if (!value) refuse(Fault::Format, key, " must be ", wanted);
  return *value;
}

int Metadata::in_range(std::string_view key, int64_t value, int low, int high) const {
  if (value < low || value > high) {
    refuse(Fault::Format, key, " is ", value, ", outside ", low, " to ", high);
  }
  return static_cast<int>(value);
}

int Metadata::integer(std::string_view key, int low, int high, std::optional<int> fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (const auto* list = std::get_if<std::vector<int64_t>>(&at(key)); list && !list->empty()) {
    if (std::ssize(*list) > kMaxLayers) {
      refuse(Fault::Format, key, " has ", list->size(), " values, more than a model has layers");
    }
    if (std::ranges::min(*list) != std::ranges::max(*list)) {
      refuse(Fault::Unsupported, key, " varies from layer to layer");
    }
    return in_range(key, list->front(), low, high);
  }
  return in_range(key, as<int64_t>(key, "an integer"), low, high);
}

double Metadata::real(std::string_view key, double low, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const auto* whole = std::get_if<int64_t>(&at(key));
  const double value = whole ? static_cast<double>(*whole) : as<double>(key, "a number");
  if (std::isnan(value) || value < low || value > std::numeric_limits<float>::max()) {
    refuse(Fault::Format, key, " is ", value, "; it must be finite and at least ", low);
  }
  return value;
}

bool Metadata::flag(std::string_view key, std::optional<bool> fallback) const {
  return fallback && !has(key) ? *fallback : as<bool>(key, "true or false");
}

std::string Metadata::text(std::string_view key, std::optional<std::string_view> fallback) const {
  return std::string(fallback && !has(key) ? *fallback : as<std::string_view>(key, "a string"));
}

std::vector<int> Metadata::integers(std::string_view key, int low, int high) const {
  std::vector<int> values;
  for (const int64_t value : as<std::vector<int64_t>>(key, "an array of integers")) {
    values.push_back(in_range(key, value, low, high));
  }
  return values;
}

std::vector<bool> Metadata::flags(std::string_view key, size_t count) const {
  const auto& values = as<std::vector<bool>>(key, "an array of true or false");
  if (values.size() != count) {
    refuse(Fault::Format, key, " has ", values.size(), " entries, not ", count);
  }
  return values;
}

}  // namespace draftline
