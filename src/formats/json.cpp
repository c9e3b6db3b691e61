#include "formats/json.hpp"

#include "core/error.hpp"

namespace nybble::impl::formats {
namespace {

constexpr int max_nesting = 64;

// Limits nesting before anything is built, and overwrites the NaN and Infinity that Python leaves in the configs of
// some models. No setting that nybble reads can be either.
std::string screen(std::string_view original, const std::string& source) {
  std::string text(original);
  int nesting = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == '{' || text[i] == '[') {
      if (++nesting > max_nesting) fail(NYBBLE_BAD_FILE, "{} nests more than {} deep", source, max_nesting);
    } else if (text[i] == '}' || text[i] == ']') {
      --nesting;
    }
    for (const std::string_view word : {"NaN", "Infinity"}) {
      if (i < text.size() && text[i] == word[0] && original.substr(i).starts_with(word)) {
        text.replace(i, word.size(), fmt::format("{:<{}}", 0, word.size()));
      }
    }
  }
  return text;
}

}  // namespace

Json parse_json_object(std::string_view text, const std::string& source) {
  if (text.size() > max_json_bytes) {
    fail(NYBBLE_BAD_FILE, "{} has {} bytes; the limit is {}", source, text.size(), max_json_bytes);
  }
  try {
    Json json = Json::parse(screen(text, source));
    if (!json.is_object()) fail(NYBBLE_BAD_FILE, "{} holds a JSON {}; it must be an object", source, json.type_name());
    return json;
  } catch (const Json::exception& error) {
    // Without the library's tag before it, and the raw bytes that it quotes after it.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    fail(NYBBLE_BAD_FILE, "{} is not JSON in UTF-8: {}", source, reason.substr(0, reason.find("; last read")));
  }
}

const Json& member(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found != object.end() ? *found : null;
}

}  // namespace nybble::impl::formats
