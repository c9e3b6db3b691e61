#pragma once

#include <fmt/format.h>
#include <nybble/types.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace nybble::impl {

// Thrown inside the library; the C entry points turn it into a status and a message.
class Error : public std::runtime_error {
 public:
  Error(nybble_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  nybble_status status() const noexcept { return status_; }

 private:
  nybble_status status_;
};

// A message names the thing, what was found and what is accepted.
template <class... Args>
[[noreturn]] void fail(nybble_status status, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(status, fmt::format(message, std::forward<Args>(args)...));
}

// Checks a caller's argument.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(NYBBLE_INVALID_ARGUMENT, message, std::forward<Args>(args)...);
}

}  // namespace nybble::impl
