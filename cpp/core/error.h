// The library's exception type, and fail(), which builds its message and throws.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace draftline {

// What went wrong. The bindings raise one Python exception class per kind.
enum class Fault { Argument, MissingFile, Format, Unsupported, Mismatch, Device, Context, Numeric };

// Visible even to code that hides its symbols, so that it is caught across shared objects.
class [[gnu::visibility("default")]] Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, concat(parts...));
}

}  // namespace draftline
