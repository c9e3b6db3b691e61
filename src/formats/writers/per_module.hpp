#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "formats/config.hpp"
#include "formats/writers/wildcards.hpp"

namespace nybble::impl::formats {

// A setting that has a value for the model, and others for modules by name or by wildcard.
//
// Writers take the first pattern that fits, but saving a config sorts its keys. So the order is not trusted, and all
// the patterns that may fit a module have to agree.
template <class Value>
class PerModule {
 public:
  PerModule() = default;
  explicit PerModule(Value value) { set_default(std::move(value)); }

  void set_default(Value value) { default_ = noted(std::move(value)); }
  void set(const std::string& module, Value value) { by_name_.emplace(lower_case(module), noted(std::move(value))); }

  // Without a wildcard, the value may be any module's.
  void set_where(const std::optional<std::string>& wildcard, Value value) {
    patterns_.push_back({wildcard ? std::optional(lower_case(*wildcard)) : std::nullopt, noted(std::move(value))});
  }

  std::optional<Value> of(const std::string& module) const {
    if (default_ && all_alike_) return default_;
    const std::string name = lower_case(module);
    if (const auto named = by_name_.find(name); named != by_name_.end()) return named->second;
    if (patterns_.size() > max_patterns) {
      fail(NYBBLE_UNSUPPORTED, "the config has {} patterns of modules; the limit is {}", patterns_.size(),
           max_patterns);
    }
    std::vector<Value> possible;
    bool is_matched = false;
    for (const auto& [wildcard, value] : patterns_) {
      if (wildcard && !fits_wildcard(name, *wildcard)) continue;
      possible.push_back(value);
      is_matched = is_matched || wildcard;
    }
    if (!is_matched && default_) possible.push_back(*default_);
    if (possible.empty()) return std::nullopt;
    if (std::ranges::count(possible, possible[0]) != std::ssize(possible)) {
      fail(NYBBLE_UNSUPPORTED, "the config's patterns of modules leave its data type open; give it an entry by name");
    }
    return possible[0];
  }

 private:
  static constexpr size_t max_patterns = 1024;

  struct Pattern {
    std::optional<std::string> wildcard;
    Value value;
  };

  Value noted(Value value) {
    if (!first_) first_ = value;
    all_alike_ = all_alike_ && value == *first_;
    return value;
  }

  std::optional<Value> default_;
  std::map<std::string, Value> by_name_;
  std::vector<Pattern> patterns_;
  std::optional<Value> first_;
  bool all_alike_ = true;
};

}  // namespace nybble::impl::formats
