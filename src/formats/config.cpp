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

// Null if there is no such file. A broken link is not that: it is a download that has not finished.
Json read_if_present(const std::filesystem::path& path) {
  std::error_code error;
  if (!exists(symlink_status(path, error))) return nullptr;
  const MappedFile file(path);
  return parse_json_object(file.text(), file.name());
}

}  // namespace

std::string lower_case(std::string text) {
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return text;
}

Config::Config(const std::filesystem::path& folder) {
  add(read_if_present(folder / "quantize_config.json"), "");
  add(read_if_present(folder / "quant_config.json"), "");
  const Json model = read_if_present(folder / "config.json");
  for (const Json* level : {&model, &member(model, "text_config")}) {
    for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
      if (member(*level, key).is_object()) add(member(*level, key), "");
    }
  }
}

void Config::add(const Json& json, const std::string& key) {
  if (settings_ == max_settings || key.size() > max_key_bytes) {
    fail(NYBBLE_BAD_FILE, "the quantization config has more than {} settings, or a key of more than {} bytes",
         max_settings, max_key_bytes);
  }
  if (json.is_object()) {
    for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
      add(value, key + (key.empty() ? "" : ".") + lower_case(name));
    }
  } else if (json.is_array()) {
    for (const Json& element : json) add(element, key);
  } else if (!json.is_null()) {
    const std::string value = json.is_number_float()
                                  ? fmt::format("{}", json.get<double>())
                                  : lower_case(json.is_string() ? json.get<std::string>() : json.dump());
    first_.try_emplace(key, Setting{key, value, settings_++});
    const size_t last_dot = key.rfind('.');
    by_ending_[key.substr(last_dot + 1)].insert(value);
    if (last_dot != std::string::npos) by_ending_[key.substr(key.rfind('.', last_dot - 1) + 1)].insert(value);
  }
}

const Config::Setting* Config::find(Keys keys) const {
  const Setting* earliest = nullptr;
  for (const std::string_view key : keys) {
    const auto found = first_.find(key);
    if (found != first_.end() && (earliest == nullptr || found->second.position < earliest->position)) {
      earliest = &found->second;
    }
  }
  return earliest;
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

const Config::Values& Config::anywhere(std::string_view ending) const {
  static const Values none;
  const auto found = by_ending_.find(ending);
  return found != by_ending_.end() ? found->second : none;
}

}  // namespace nybble::impl::formats
