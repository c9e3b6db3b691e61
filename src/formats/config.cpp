#include "formats/config.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include "core/error.hpp"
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

char lower_letter(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

std::string text_of(const Json& value) {
  if (value.is_structured()) return "";
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  return lower_case(value.is_string() ? value.get<std::string>() : value.dump());
}

void collect(const Json& json, std::string_view pattern, const std::string& key, const std::string& name,
             std::vector<Config::Setting>& found) {
  if (json.is_array()) {
    for (const Json& element : json) collect(element, pattern, key, name, found);
  } else if (pattern.empty()) {
    if (!json.is_null()) found.push_back({key, name, text_of(json), &json});
  } else if (json.is_object()) {
    for (const auto& [inner, value] : json.get_ref<const Json::object_t&>()) {
      const auto rest = rest_of_pattern(pattern, inner);
      if (rest) collect(value, *rest, key.empty() ? inner : fmt::format("{}.{}", key, inner), inner, found);
    }
  }
}

int64_t integer_of(const Config::Setting& setting) {
  const char* end = setting.value.data() + setting.value.size();
  int64_t value = 0;
  if (const auto [rest, error] = std::from_chars(setting.value.data(), end, value);
      rest != end || error != std::errc()) {
    fail(NYBBLE_BAD_FILE, "the config's {} is '{}'; it must be a whole number", setting.key, setting.value);
  }
  return value;
}

bool flag_of(const Config::Setting& setting) {
  if (!is_one_of(setting.value, "true|1|false|0")) {
    fail(NYBBLE_BAD_FILE, "the config's {} is '{}'; it must be true or false", setting.key, setting.value);
  }
  return is_one_of(setting.value, "true|1");
}

}  // namespace

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), lower_letter);
  return text;
}

bool is_one_of(std::string_view word, std::string_view alternatives) {
  while (!alternatives.empty()) {
    const std::string_view first = alternatives.substr(0, alternatives.find('|'));
    if (std::ranges::equal(word, first, {}, lower_letter)) return true;
    alternatives.remove_prefix(std::min(first.size() + 1, alternatives.size()));
  }
  return false;
}

std::optional<std::string_view> rest_of_pattern(std::string_view pattern, std::string_view name) {
  const std::string_view first = pattern.substr(0, pattern.find('.'));
  if (first != "*" && !is_one_of(name, first)) return std::nullopt;
  return pattern.substr(std::min(first.size() + 1, pattern.size()));
}

bool is_set(const Json& value) {
  if (value.is_structured()) return std::any_of(value.begin(), value.end(), is_set);
  const std::string text = text_of(value);
  return !value.is_null() && !text.empty() && text != "false";
}

Config::Config(const std::filesystem::path& folder) {
  add(read_if_present(folder / "quantize_config.json"));
  add(read_if_present(folder / "quant_config.json"));
  const Json model = read_if_present(folder / "config.json");
  for (const Json* level : {&model, &member(model, "text_config")}) {
    for (const char* key : {"quantization_config", "compression_config", "quantization"}) add(member(*level, key));
  }
  add(read_if_present(folder / "hf_quant_config.json"));
}

Config Config::within(const Setting& setting) {
  Config config;
  config.add(*setting.json);
  return config;
}

void Config::add(Json source) {
  if (!source.is_object()) return;
  // ModelOpt and the first compressed-tensors wrap most of their settings once more.
  for (const char* key : {"quantization", "quantization_config"}) {
    if (!member(source, key).is_object()) continue;
    add(std::move(source[key]));
    source.erase(key);
  }
  count(source, 0);
  sources_.push_back(std::move(source));
}

void Config::count(const Json& json, size_t key_bytes) {
  if (settings_ >= max_settings || key_bytes > max_key_bytes) {
    fail(NYBBLE_BAD_FILE, "the quantization config has more than {} settings, or a key of more than {} bytes",
         max_settings, max_key_bytes);
  }
  if (json.is_object()) {
    for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
      count(value, key_bytes + (key_bytes == 0 ? 0 : 1) + name.size());
    }
  } else if (json.is_array()) {
    for (const Json& element : json) {
      count(element, key_bytes);
      if (element.is_object()) ++settings_;
    }
  } else if (!json.is_null()) {
    ++settings_;
  }
}

void Config::remove_sources(const std::function<bool(const Config& source)>& unwanted) {
  for (Json& source : std::exchange(*this, {}).sources_) {
    Config alone;
    alone.add(source);
    if (!unwanted(alone)) add(std::move(source));
  }
}

std::vector<Config::Setting> Config::find_all(std::string_view pattern) const {
  std::vector<Setting> found;
  for (const Json& source : sources_) collect(source, pattern, "", "", found);
  return found;
}

std::set<std::string> Config::texts(std::string_view pattern) const {
  std::set<std::string> values;
  for (const Setting& setting : find_all(pattern)) values.insert(setting.value);
  return values;
}

std::vector<int64_t> Config::integers(std::string_view pattern) const {
  std::vector<int64_t> values;
  std::ranges::transform(find_all(pattern), std::back_inserter(values), integer_of);
  return values;
}

std::set<bool> Config::flags(std::string_view pattern) const {
  std::set<bool> values;
  for (const Setting& setting : find_all(pattern)) values.insert(flag_of(setting));
  return values;
}

std::optional<std::string> Config::text(std::string_view pattern) const {
  const auto found = find_all(pattern);
  return found.empty() ? std::nullopt : std::optional(found[0].value);
}

std::optional<int64_t> Config::integer(std::string_view pattern) const {
  const auto found = find_all(pattern);
  return found.empty() ? std::nullopt : std::optional(integer_of(found[0]));
}

std::optional<bool> Config::flag(std::string_view pattern) const {
  const auto found = find_all(pattern);
  return found.empty() ? std::nullopt : std::optional(flag_of(found[0]));
}

}  // namespace nybble::impl::formats
