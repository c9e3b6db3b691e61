// OpenCL's three styles of call, with failures as exceptions.
#pragma once

#include <string>

#include "opencl/driver.hpp"

namespace nybble::impl::opencl {

void check(cl_int status, const char* doing);

// For the clCreate functions.
template <class Function, class... Arguments>
auto create(const char* doing, Function function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  auto* handle = function(arguments..., &status);
  check(status, doing);
  return Owned<decltype(handle)>(handle);
}

// For the clGet...Info functions.
template <class Value, class Function, class... Arguments>
Value query(Function function, Arguments... arguments) {
  constexpr const char* doing = "asking for the properties of a device, queue or buffer";
  Value value{};
  if constexpr (std::is_same_v<Value, std::string>) {
    size_t bytes = 0;
    check(function(arguments..., 0, nullptr, &bytes), doing);
    value.resize(bytes);
    check(function(arguments..., bytes, value.data(), nullptr), doing);
    value.erase(value.find_last_not_of(std::string(" \n\0", 3)) + 1);
  } else {
    check(function(arguments..., sizeof(Value), &value, nullptr), doing);  // NOLINT(bugprone-sizeof-expression)
  }
  return value;
}

}  // namespace nybble::impl::opencl
