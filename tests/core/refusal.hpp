#pragma once

#include <gtest/gtest.h>
#include <nybble/types.hpp>

#include <functional>
#include <string_view>

namespace nybble::test {

// The call throws an Error with this status, and these words in its message.
inline testing::AssertionResult refuses(const std::function<void()>& call, std::string_view words,
                                        nybble_status status = NYBBLE_INVALID_ARGUMENT) {
  try {
    call();
  } catch (const Error& error) {
    const bool named = std::string_view(error.what()).find(words) != std::string_view::npos;
    return testing::AssertionResult(error.status() == status && named)
           << "wanted status " << status << " and '" << words << "'; got " << error.status() << ": " << error.what();
  }
  return testing::AssertionFailure() << "wanted '" << words << "', but the call succeeded";
}

}  // namespace nybble::test
