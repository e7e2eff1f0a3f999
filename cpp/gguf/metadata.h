#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/error.h"

namespace draftline {

inline constexpr int kMaxLayers = 1024;

// Widths are dropped: writers disagree on them. Strings point into the mapped file.
using Value =
    std::variant<bool, int64_t, uint64_t, double, std::string_view, std::vector<bool>,
                 std::vector<int64_t>, std::vector<double>, std::vector<std::string_view>>;

// A GGUF file's keys. A key of the wrong type or range is a Format error that names it; so is a
// missing one, unless there is a fallback.
class Metadata {
 public:
  using Entries = std::map<std::string, Value, std::less<>>;

  Metadata() = default;
  Metadata(std::string path, Entries entries);

  const Entries& entries() const { return entries_; }
  bool has(std::string_view key) const { return entries_.contains(key); }

  // The key's value, or null.
  const Value* find(std::string_view key) const;

  // From now on this object remembers which values are read, so only one thread may use it.
  void track_reads() { read_ = std::make_shared<KeySet>(); }
  bool was_read(std::string_view key) const { return read_ && read_->contains(key); }

  // Also takes a per-layer array whose entries are all equal.
  int integer(std::string_view key, int low, int high, std::optional<int> fallback = {}) const;
  // Finite and at least `low`.
  double real(std::string_view key, double low, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, std::optional<bool> fallback = {}) const;
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  std::vector<int> integers(std::string_view key, int low, int high) const;
  std::vector<bool> flags(std::string_view key, size_t count) const;

  template <typename... Parts>
  [[noreturn]] void refuse(Fault fault, const Parts&... parts) const {
    fail(fault, path_, ": ", parts...);
  }

 private:
  using KeySet = std::set<std::string, std::less<>>;

  const Value& at(std::string_view key) const;
  template <typename T>
  const T& as(std::string_view key, const char* wanted) const;
  int in_range(std::string_view key, int64_t value, int low, int high) const;

  std::string path_;
  Entries entries_;
  std::shared_ptr<KeySet> read_;
};

}  // namespace draftline
