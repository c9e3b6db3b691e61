#include "core/forced_plan.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "core/error.hpp"

namespace nybble::impl {

ForcedPlan parse_forced_plan(const std::string& text, std::span<const char* const> kernel_names) {
  ForcedPlan plan;
  std::istringstream words(text);
  words >> plan.kernel;
  require(std::ranges::find(kernel_names, plan.kernel) != kernel_names.end(),
          "this device has no kernel called '{}'; it has {}", plan.kernel, fmt::join(kernel_names, ", "));
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    const char* end = word.data() + word.size();
    int value = 0;
    const auto parsed = std::from_chars(word.data() + std::min(equals, word.size() - 1) + 1, end, value);
    require(parsed.ec == std::errc{} && parsed.ptr == end, "the plan has '{}'; a setting is name=integer", word);
    plan.settings[word.substr(0, equals)] = value;
  }
  return plan;
}

}  // namespace nybble::impl
