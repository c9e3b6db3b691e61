#include "formats/names.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace nybble::impl::formats {

bool in_natural_order(std::string_view a, std::string_view b) {
  const size_t common = std::ranges::mismatch(a, b).in1 - a.begin();
  const auto digits_after = [common](std::string_view name) {
    return std::min(name.find_first_not_of("0123456789", common), name.size()) - common;
  };
  return std::pair(digits_after(a), a.substr(common)) < std::pair(digits_after(b), b.substr(common));
}

size_t edits_to_match(std::string_view typed, std::string_view name) {
  std::vector<size_t> edits(typed.size() + 1);
  std::iota(edits.begin(), edits.end(), 0);
  size_t fewest = edits.back();
  for (const char letter : name) {
    size_t diagonal = 0;
    for (size_t i = 1; i < edits.size(); ++i) {
      const size_t by_substitution = diagonal + (typed[i - 1] == letter ? 0 : 1);
      diagonal = std::exchange(edits[i], std::min({by_substitution, edits[i] + 1, edits[i - 1] + 1}));
    }
    fewest = std::min(fewest, edits.back());
  }
  return fewest;
}

}  // namespace nybble::impl::formats
