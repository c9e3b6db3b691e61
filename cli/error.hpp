#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace nybble::cli {

// A wrong call, for which the program exits with 2. Any other exception is a failed job, and exits with 1.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class Exception = std::runtime_error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace nybble::cli
