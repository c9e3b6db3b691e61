#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.hpp"

namespace nybble::impl::formats {

// A model's quantization settings, from whichever files hold them. It knows no writer: each asks for its own keys.
//
// A key is asked for by a pattern such as "dynamic.*.sym|bits": names joined by dots, where `*` is any one name and `|`
// parts alternatives. Letter case makes no difference, and each element of a list is a setting under the list's key.
class Config {
 public:
  struct Setting {
    std::string key;    // the whole of it, as the file spells it
    std::string name;   // its last name
    std::string value;  // in lower case; empty for an object
    const Json* json;   // valid until the config changes
  };

  Config() = default;
  explicit Config(const std::filesystem::path& folder);

  // The settings within one that is an object.
  static Config within(const Setting& setting);

  // An object of settings, which yield to those that came before. Anything else is passed over.
  void add(Json source);
  void remove_sources(const std::function<bool(const Config& source)>& unwanted);
  std::span<const Json> sources() const { return sources_; }
  bool empty() const { return settings_ == 0; }

  // A setting that is null counts as absent, here and below.
  std::vector<Setting> find_all(std::string_view pattern) const;
  bool has(std::string_view pattern) const { return !find_all(pattern).empty(); }
  std::set<std::string> texts(std::string_view pattern) const;
  std::vector<int64_t> integers(std::string_view pattern) const;
  std::set<bool> flags(std::string_view pattern) const;

  // The first setting that fits.
  std::optional<std::string> text(std::string_view pattern) const;
  std::optional<int64_t> integer(std::string_view pattern) const;
  std::optional<bool> flag(std::string_view pattern) const;

 private:
  void count(const Json& json, size_t key_bytes);

  std::vector<Json> sources_;
  size_t settings_ = 0;
};

// Whether the word is among alternatives such as "gemm|gemv", in any letter case.
bool is_one_of(std::string_view word, std::string_view alternatives);

// Takes the first name off a pattern, if a key's name fits it.
std::optional<std::string_view> rest_of_pattern(std::string_view pattern, std::string_view name);

// Whether a value holds anything but null, false and empty texts.
bool is_set(const Json& value);

std::string lower_case(std::string text);

}  // namespace nybble::impl::formats
