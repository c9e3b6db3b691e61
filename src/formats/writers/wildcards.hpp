// Patterns of modules' names. A regular expression from a file could take forever to match, and a wildcard cannot.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nybble::impl::formats {

// With `*`, `?` and `[...]`, as in Python's fnmatch.
bool fits_wildcard(const std::string& name, const std::string& wildcard);

// The wildcard that fits the names in which Python's re.search finds the expression, if it is that simple.
std::optional<std::string> wildcard_for_search(std::string_view expression);

}  // namespace nybble::impl::formats
