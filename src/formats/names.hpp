// Comparing names as a person would.
#pragma once

#include <cstddef>
#include <string_view>

namespace nybble::impl::formats {

// As `<`, but of two runs of digits the shorter comes first.
bool in_natural_order(std::string_view a, std::string_view b);

// The edits that turn `typed` into some stretch of `name`, so that "0.mlp.down" is close to a name that holds it.
size_t edits_to_match(std::string_view typed, std::string_view name);

}  // namespace nybble::impl::formats
