#include "formats/writers/keys.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace nybble::impl::formats {
namespace {

using Patterns = std::vector<std::string_view>;

class UnknownKeys {
 public:
  explicit UnknownKeys(const Model& model) : model_(model) {}

  // `patterns` are what remains of those that fit `key`.
  void search(const Json& json, const std::string& key, const Patterns& patterns) {
    if (json.is_array()) {
      for (const Json& element : json) search(element, key, patterns);
    }
    if (!json.is_object()) return;
    for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
      const Patterns rests = narrow(patterns, name, !key.empty() || names_module(name, value));
      if (std::ranges::count(rests, "") != 0 || !is_set(value)) continue;
      const std::string inner = key.empty() ? name : fmt::format("{}.{}", key, name);
      if (!rests.empty()) {
        search(value, inner, rests);
      } else if (names_.insert(lower_case(name)).second) {
        keys_.push_back(inner);
      }
    }
  }

  // A name that many modules or files repeat is here once.
  std::span<const std::string> keys() const { return keys_; }

 private:
  static Patterns narrow(const Patterns& patterns, const std::string& name, bool fits_star) {
    Patterns rests;
    for (const std::string_view pattern : patterns) {
      const auto rest = rest_of_pattern(pattern, name);
      if (rest && (fits_star || !pattern.starts_with('*'))) rests.push_back(*rest);
    }
    return rests;
  }

  // The file need not hold the module, which may be tied to another.
  bool names_module(const std::string& name, const Json& value) const {
    return name.find('.') != std::string::npos || value.contains("bits") || model_.has_layer(name);
  }

  const Model& model_;
  std::set<std::string> names_;
  std::vector<std::string> keys_;
};

}  // namespace

void require_no_refusal(const Config& config, const KeyTable& table) {
  for (const auto& [key, reason, accepted] : table.refused) {
    for (const Config::Setting& setting : config.find_all(key)) {
      if (!is_set(*setting.json) || is_one_of(setting.value, accepted)) continue;
      fail(NYBBLE_UNSUPPORTED, "the config's {} is {}: {}", setting.key,
           setting.value.empty() ? "set" : fmt::format("'{}'", setting.value), reason);
    }
  }
}

std::optional<std::string> warn_of_unknown_keys(const Model& model, std::span<const KeyTable* const> tables) {
  Patterns known{"quant_method|method"};
  for (const KeyTable* table : tables) {
    known.insert(known.end(), table->used.begin(), table->used.end());
    known.insert(known.end(), table->harmless.begin(), table->harmless.end());
    std::ranges::transform(table->refused, std::back_inserter(known), &Refusal::key);
  }
  UnknownKeys unknown(model);
  for (const Json& source : model.config.sources()) unknown.search(source, "", known);

  constexpr size_t most_named = 32;
  const auto keys = unknown.keys();
  if (keys.empty()) return std::nullopt;
  return fmt::format(
      "the quantization config sets '{}'{}, which nybble does not know and ignores; if that changes what the weights "
      "mean, the results are wrong",
      fmt::join(keys.first(std::min(keys.size(), most_named)), "', '"),
      keys.size() > most_named ? fmt::format(" and {} more", keys.size() - most_named) : "");
}

}  // namespace nybble::impl::formats
