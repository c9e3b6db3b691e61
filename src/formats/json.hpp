#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace nybble::impl::formats {

using Json = nlohmann::json;

// The same as the limit on a header in the safetensors library.
inline constexpr uint64_t max_json_bytes = 100'000'000;

// Reads a JSON object as Python writes it. `source` is what messages call the text.
Json parse_json_object(std::string_view text, const std::string& source);

// Null unless `object` is an object that has the key.
const Json& member(const Json& object, const char* key);

}  // namespace nybble::impl::formats
