#include "formats/config.hpp"

#include <algorithm>
#include <charconv>

#include "core/error.hpp"
#include "formats/json.hpp"
#include "formats/mapped_file.hpp"

namespace nybble::impl::formats {
namespace {

constexpr size_t max_settings = 1 << 20;
constexpr size_t max_key_bytes = 1024;

std::string lower_case(std::string text) {
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return text;
}

void flatten(const Json& json, const std::string& key, std::vector<Config::Setting>& settings) {
  if (settings.size() == max_settings || key.size() > max_key_bytes) {
    fail(NYBBLE_BAD_FILE, "the quantization config has more than {} settings, or a key of more than {} bytes",
         max_settings, max_key_bytes);
  }
  if (json.is_object()) {
    for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
      flatten(value, key + (key.empty() ? "" : ".") + lower_case(name), settings);
    }
  } else if (json.is_array()) {
    for (const Json& element : json) flatten(element, key, settings);
  } else if (json.is_number_float()) {
    settings.push_back({key, fmt::format("{}", json.get<double>())});
  } else if (!json.is_null()) {
    settings.push_back({key, lower_case(json.is_string() ? json.get<std::string>() : json.dump())});
  }
}

// Null if there is no such file. A broken link is not that: it is a download that has not finished.
Json read_if_present(const std::filesystem::path& path) {
  std::error_code error;
  if (!exists(symlink_status(path, error))) return nullptr;
  const MappedFile file(path);
  return parse_json_object(file.text(), file.name());
}

}  // namespace

Config::Config(const std::filesystem::path& folder) {
  flatten(read_if_present(folder / "quantize_config.json"), "", settings_);
  flatten(read_if_present(folder / "quant_config.json"), "", settings_);
  const Json model = read_if_present(folder / "config.json");
  flatten(member(model, "quantization_config"), "", settings_);
  flatten(member(member(model, "text_config"), "quantization_config"), "", settings_);
}

const Config::Setting* Config::find(Keys keys) const {
  const auto found = std::ranges::find_first_of(settings_, keys, {}, &Setting::key);
  return found != settings_.end() ? &*found : nullptr;
}

std::optional<std::string> Config::text(Keys keys) const {
  const Setting* setting = find(keys);
  return setting != nullptr ? std::optional(setting->value) : std::nullopt;
}

std::optional<int64_t> Config::integer(Keys keys) const {
  const Setting* setting = find(keys);
  if (setting == nullptr) return std::nullopt;
  const char* end = setting->value.data() + setting->value.size();
  int64_t value = 0;
  if (const auto [rest, error] = std::from_chars(setting->value.data(), end, value);
      rest != end || error != std::errc()) {
    fail(NYBBLE_BAD_FILE, "the config's {} is '{}'; it must be a whole number", setting->key, setting->value);
  }
  return value;
}

std::optional<bool> Config::flag(Keys keys) const {
  const Setting* setting = find(keys);
  if (setting == nullptr) return std::nullopt;
  if (setting->value == "true" || setting->value == "1") return true;
  if (setting->value == "false" || setting->value == "0") return false;
  fail(NYBBLE_BAD_FILE, "the config's {} is '{}'; it must be true or false", setting->key, setting->value);
}

std::vector<std::string> Config::list(std::string_view key) const {
  std::vector<std::string> values;
  for (const Setting& setting : settings_) {
    if (setting.key == key) values.push_back(setting.value);
  }
  return values;
}

}  // namespace nybble::impl::formats
