#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::impl::formats {

// A model's quantization settings, from whichever files hold them. It knows no format: each packing asks for its own.
class Config {
 public:
  // Keys and values are in lower case. A nested key is joined by dots, and each element of a list is a setting.
  struct Setting {
    std::string key;
    std::string value;
  };

  // The spellings of one key.
  using Keys = std::initializer_list<std::string_view>;

  Config() = default;
  explicit Config(const std::filesystem::path& folder);

  bool empty() const { return settings_.empty(); }

  // The first setting under any of the keys. One that is null counts as absent.
  std::optional<std::string> text(Keys keys) const;
  std::optional<int64_t> integer(Keys keys) const;
  std::optional<bool> flag(Keys keys) const;

  std::vector<std::string> list(std::string_view key) const;

 private:
  const Setting* find(Keys keys) const;

  std::vector<Setting> settings_;
};

}  // namespace nybble::impl::formats
