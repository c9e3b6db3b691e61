#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace nybble::impl::formats {

// A model's quantization settings, from whichever files hold them. It knows no format: each packing asks for its own.
//
// Keys and values are in lower case. A nested key is joined by dots, and each element of a list is a value.
class Config {
 public:
  // The spellings of one key.
  using Keys = std::initializer_list<std::string_view>;
  using Values = std::set<std::string, std::less<>>;

  Config() = default;
  explicit Config(const std::filesystem::path& folder);

  bool empty() const { return first_.empty(); }

  // The first setting under any of the keys. One that is null counts as absent.
  std::optional<std::string> text(Keys keys) const;
  std::optional<int64_t> integer(Keys keys) const;
  std::optional<bool> flag(Keys keys) const;

  // The values of all keys that end in these one or two names, as those of single modules do.
  const Values& anywhere(std::string_view ending) const;

 private:
  struct Setting {
    std::string key;
    std::string value;
    size_t position;
  };

  void add(const nlohmann::json& json, const std::string& key);
  const Setting* find(Keys keys) const;

  size_t settings_ = 0;
  std::map<std::string, Setting, std::less<>> first_;
  std::map<std::string, Values, std::less<>> by_ending_;
};

std::string lower_case(std::string text);

}  // namespace nybble::impl::formats
