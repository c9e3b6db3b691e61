#include "formats/writers/wildcards.hpp"

#include <fnmatch.h>

namespace nybble::impl::formats {

bool fits_wildcard(const std::string& name, const std::string& wildcard) {
  return fnmatch(wildcard.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

std::optional<std::string> wildcard_for_search(std::string_view expression) {
  const auto take = [&](std::string_view start) {
    const bool is_next = expression.starts_with(start);
    if (is_next) expression.remove_prefix(start.size());
    return is_next;
  };
  std::string wildcard = take("^") ? "" : "*";
  while (!expression.empty() && expression != "$") {
    if (take(".*")) {
      wildcard += '*';
    } else if (take(".")) {
      wildcard += '?';
    } else if (take("\\.")) {
      wildcard += '.';
    } else if (expression.find_first_of("\\^$*+?|()[]{}") == 0) {
      return std::nullopt;
    } else {
      wildcard += expression[0];
      expression.remove_prefix(1);
    }
  }
  return expression == "$" ? wildcard : wildcard + '*';
}

}  // namespace nybble::impl::formats
